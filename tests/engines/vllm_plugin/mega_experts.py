"""Builds, loads and calls a Mega MoE layer with no model around it."""

import torch
from layers import CLAMP
from vllm import distributed
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as theirs
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights


def make_experts(config, num_slots=8, create=theirs.DeepGemmMegaMoEExperts, **changes):
    group = distributed.get_ep_group()
    local = num_slots // group.world_size
    arguments = {
        "num_experts": num_slots,
        "num_local_experts": local,
        "experts_start_idx": group.rank_in_group * local,
        "num_logical_experts": 8,
        "top_k": 2,
        "hidden_size": 256,
        "intermediate_size": 128,
        "activation": theirs.MegaMoEActivation("swiglu", clamp=CLAMP),
        "weight_format": theirs.MEGA_MOE_MXFP4,
        "prefix": "model.layers.0.ffn.experts",
    }
    return create(config, **arguments | changes)


def checkpoint_of(layer, suffixes=("weight", "weight_scale")):
    """Every tensor of codes comes before any scales, as it may in a file."""
    for half, suffix in enumerate(suffixes):
        for expert in range(layer.experts):
            parts = (*layer.w1[half][expert].chunk(2), layer.w2[half][expert])
            for stem, part in zip(("w1", "w3", "w2"), parts, strict=True):
                yield f"{expert}.{stem}.{suffix}", part.cpu().view((torch.int8, torch.float8_e8m0fnu)[half])


def load(experts, layer, **options):
    loaded = set(experts.load_weights(checkpoint_of(layer, **options)))
    finalize_model_weights(experts)
    assert loaded == {name for name, _ in experts.named_parameters()}
    return experts


def run(experts, inputs, *shared):
    with torch.inference_mode():
        return experts(inputs.x, inputs.topk_weights, inputs.topk_idx, *shared)
