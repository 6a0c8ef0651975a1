"""Writes small checkpoints in the layouts of real ones."""

import json

import torch
from layers import CLAMP
from megamoe import reference
from safetensors.torch import save_file

NUMBERS = (2, 10)  # Text would sort them the other way.
INDEX = "model.safetensors.index.json"


def deepseek(name, codes, scales):
    return {f"{name}.weight": codes.view(torch.int8), f"{name}.scale": scales.view(torch.float8_e8m0fnu)}


def kimi(name, codes, scales):
    return {f"{name}.weight_packed": codes, f"{name}.weight_scale": scales}


def floating(name, codes, scales):
    return {f"{name}.weight": reference.dequantize_weights(codes, scales).bfloat16()}


def block_fp8(name, codes, scales):
    return {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}


def deepseek_shared(name, codes, scales):
    return {f"{name}.weight": codes, f"{name}.scale": scales.to(torch.float8_e8m0fnu)}


def projections(w1, w2, expert):
    return *zip(*(part[expert].chunk(2) for part in w1), strict=True), [part[expert] for part in w2]


def tensors_of(layers, store=deepseek, prefix="layers.{}.ffn", stems=("w1", "w3", "w2"), store_shared=None):
    tensors = {"embed.weight": torch.zeros(4, 256)}
    for number, layer in zip(NUMBERS, layers, strict=True):
        name = prefix.format(number)
        tensors |= {f"{name}.gate.weight": torch.ones(8)}
        if store_shared is None:
            tensors |= {f"{name}.shared_experts.unknown": torch.ones(8)}
        else:
            for stem, pair in zip(stems, projections(*layer.stored_shared.values(), 0), strict=True):
                tensors |= store_shared(f"{name}.shared_experts.{stem}", *pair)
        for expert in range(layer.experts):
            for stem, pair in zip(stems, projections(layer.w1, layer.w2, expert), strict=True):
                tensors |= store(f"{name}.experts.{expert}.{stem}", *pair)
    return tensors


def shard_of(name):
    """Experts 0 to 3 and 4 to 7 are in files of their own, with their scales in yet others."""
    expert = name.partition(".experts.")[2][:1]
    return f"{int(expert) // 4}-{'scale' in name}.safetensors" if expert.isdigit() else "rest.safetensors"


def write(folder, tensors, sharded=True, config=None):
    places = {name: shard_of(name) if sharded else "model.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name].clone() for name in tensors if places[name] == file}, folder / file)
    if sharded:
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({"hidden_act": "silu", "swiglu_limit": CLAMP} | (config or {})))
    return folder
