"""Random checkpoints with the names, types and configs of published ones.

transformers writes all but DeepSeek V4's, whose published names are not those of its model there.
"""

import json
import math
import re
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import megamoe
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from serving.compressed import FORMATS, Format, Tensors

VOCABULARY = 4096
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    topk: int
    layers: int = 2


def _matrix(*shape: int, gain: float = 1.0) -> torch.Tensor:
    return torch.randn(shape) * (gain / math.sqrt(shape[-1]))


def _save(folder: Path, config: dict[str, Any], tensors: Tensors) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def _redraw(name: str, like: torch.Tensor) -> torch.Tensor:
    """So that the experts, and not the embedding, make up most of each layer's output."""
    if "norm" in name:
        return torch.ones(like.shape)
    if like.dim() == 1 or name.endswith("bias"):
        return 0.1 * torch.randn(like.shape)
    if "embed_tokens" in name:
        return torch.randn(like.shape) / 8
    if like.dim() == 3:  # gpt-oss has K before N.
        return _matrix(*like.mT.shape).mT
    return _matrix(*like.shape, gain=2.0 if "lm_head" in name else 1.0)


def _by_transformers(folder: Path, kind: str, sizes: Sizes, **options: Any) -> tuple[dict[str, Any], Tensors]:
    common = {
        "hidden_size": sizes.hidden,
        "num_experts_per_tok": sizes.topk,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "tie_word_embeddings": False,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **common | options), dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="100GB")
    tensors = {
        name: _redraw(name, like).to(like.dtype) for name, like in load_file(folder / "model.safetensors").items()
    }
    return json.loads((folder / "config.json").read_text()), tensors


def _in_block_fp8(kind: str, options: Callable[[Sizes], dict[str, Any]]) -> Callable[[Path, Sizes], None]:
    """The other linear layers stay in BF16, which spares vLLM minutes of compiling."""

    def write(folder: Path, sizes: Sizes) -> None:
        config, tensors = _by_transformers(folder, kind, sizes, **options(sizes))
        plain = []
        for name, weight in list(tensors.items()):
            if re.search(r"experts\..*\.weight$", name):
                codes, scales = megamoe.quantize_block_fp8(weight[None])
                tensors |= {name: codes[0], f"{name}_scale_inv": scales[0]}
            elif weight.dim() == 2:
                plain.append(name.removesuffix(".weight"))
        _save(folder, config | {"quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": plain}}, tensors)

    return write


def _in_bf16(kind: str, options: Callable[[Sizes], dict[str, Any]]) -> Callable[[Path, Sizes], None]:
    return lambda folder, sizes: _save(folder, *_by_transformers(folder, kind, sizes, **options(sizes)))


def _qwen3(sizes: Sizes) -> dict[str, Any]:
    experts = {"num_experts": sizes.experts, "moe_intermediate_size": sizes.intermediate, "norm_topk_prob": True}
    return experts | {"head_dim": 128}


def _qwen3_in(form: Format) -> Callable[[Path, Sizes], None]:
    """A seed gives the same weights in each, and in BF16, up to the rounding."""

    def write(folder: Path, sizes: Sizes) -> None:
        config, tensors = _by_transformers(folder, "qwen3_moe", sizes, **_qwen3(sizes))
        config["quantization_config"] = form.config()
        experts = [name.removesuffix(".up_proj.weight") for name in tensors if name.endswith(".up_proj.weight")]
        for expert, stems in product(experts, [("gate_proj", "up_proj"), ("down_proj",)]):
            tensors |= form.store({f"{expert}.{stem}": tensors.pop(f"{expert}.{stem}.weight") for stem in stems})
        _save(folder, config, tensors)

    return write


def _with_shared_expert(sizes: Sizes) -> dict[str, Any]:
    experts = {"n_routed_experts": sizes.experts, "moe_intermediate_size": sizes.intermediate, "n_shared_experts": 1}
    return experts | {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}


def _glm4(sizes: Sizes) -> dict[str, Any]:
    return _with_shared_expert(sizes) | {"head_dim": 128}


def _deepseek_v3(sizes: Sizes) -> dict[str, Any]:
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    return _with_shared_expert(sizes) | routing | {"num_key_value_heads": 8, "q_lora_rank": 128}


def _minimax_m2(sizes: Sizes) -> dict[str, Any]:
    routing = {"scoring_func": "sigmoid", "use_routing_bias": True}
    return routing | {"num_local_experts": sizes.experts, "intermediate_size": sizes.intermediate, "rotary_dim": 64}


def _write_gpt_oss(folder: Path, sizes: Sizes) -> None:
    experts = {"num_local_experts": sizes.experts, "intermediate_size": sizes.intermediate}
    config, tensors = _by_transformers(folder, "gpt_oss", sizes, **experts)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes, scales = megamoe.quantize_mxfp4(tensors.pop(name).mT)
        tensors |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _save(folder, config | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": plain}}, tensors)


def _v4_bf16(name: str, rows: int, k: int, gain: float = 1.0) -> Tensors:
    return {f"{name}.weight": _matrix(rows, k, gain=gain).bfloat16()}


def _v4_fp8(name: str, rows: int, k: int) -> Tensors:
    exponents = torch.randint(2, (rows // 128, k // 128)) + round(math.log2(1 / 100 / math.sqrt(k)))
    codes = (64 * torch.randn(rows, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {f"{name}.weight": codes, f"{name}.scale": (127 + exponents).byte().view(torch.float8_e8m0fnu)}


def _v4_mxfp4(name: str, rows: int, k: int) -> Tensors:
    codes, scales = megamoe.quantize_mxfp4(_matrix(1, rows, k))
    return {f"{name}.weight": codes[0].view(torch.int8), f"{name}.scale": scales[0].view(torch.float8_e8m0fnu)}


def _v4_norm(name: str, size: int) -> Tensors:
    return {f"{name}.weight": torch.ones(size).bfloat16()}


def _v4_mixer(name: str, rows: int, num_scales: int, hidden: int) -> Tensors:
    scales = torch.full((num_scales,), 0.3)
    return {f"{name}_fn": _matrix(rows, 4 * hidden), f"{name}_base": 0.1 * torch.randn(rows), f"{name}_scale": scales}


def _v4_layer(layer: str, sizes: Sizes, is_hashed: bool) -> Tensors:
    hidden, intermediate, attention, ffn = sizes.hidden, sizes.intermediate, f"{layer}.attn", f"{layer}.ffn"
    tensors = _v4_norm(f"{layer}.attn_norm", hidden) | _v4_norm(f"{layer}.ffn_norm", hidden)
    tensors |= _v4_mixer(f"{layer}.hc_attn", 24, 3, hidden) | _v4_mixer(f"{layer}.hc_ffn", 24, 3, hidden)
    tensors |= _v4_fp8(f"{attention}.wq_a", 1024, hidden) | _v4_fp8(f"{attention}.wq_b", 64 * 512, 1024)
    tensors |= _v4_fp8(f"{attention}.wkv", 512, hidden) | {f"{attention}.attn_sink": torch.randn(64)}
    tensors |= _v4_bf16(f"{attention}.wo_a", 8192, 4096) | _v4_fp8(f"{attention}.wo_b", hidden, 8192)
    tensors |= _v4_norm(f"{attention}.q_norm", 1024) | _v4_norm(f"{attention}.kv_norm", 512)
    tensors |= _v4_bf16(f"{ffn}.gate", sizes.experts, hidden)
    if is_hashed:
        tensors[f"{ffn}.gate.tid2eid"] = torch.rand(VOCABULARY, sizes.experts).topk(sizes.topk).indices
    else:
        tensors[f"{ffn}.gate.bias"] = 0.02 * torch.randn(sizes.experts)
    for stem, rows, k in (("w1", intermediate, hidden), ("w3", intermediate, hidden), ("w2", hidden, intermediate)):
        tensors |= _v4_fp8(f"{ffn}.shared_experts.{stem}", rows, k)
        for expert in range(sizes.experts):
            tensors |= _v4_mxfp4(f"{ffn}.experts.{expert}.{stem}", rows, k)
    return tensors


def _write_deepseek_v4(folder: Path, sizes: Sizes) -> None:
    """With sliding-window attention alone. Every layer but the last routes by a table of tokens."""
    hidden, num_hashed = sizes.hidden, sizes.layers - 1
    tensors = _v4_bf16("embed", VOCABULARY, hidden, math.sqrt(hidden) / 8) | _v4_bf16("head", VOCABULARY, hidden, 2.0)
    tensors |= _v4_norm("norm", hidden) | _v4_mixer("hc_head", 4, 1, hidden)
    for index in range(sizes.layers):
        tensors |= _v4_layer(f"layers.{index}", sizes, index < num_hashed)
    plain = [f"model.layers.{index}.attn.wo_a" for index in range(sizes.layers)]
    config = {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "torch_dtype": "bfloat16",
        "vocab_size": VOCABULARY, "hidden_size": hidden, "num_hidden_layers": sizes.layers,
        "num_hash_layers": num_hashed, "compress_ratios": [0] * sizes.layers, "num_nextn_predict_layers": 0,
        "moe_intermediate_size": sizes.intermediate, "n_routed_experts": sizes.experts, "n_shared_experts": 1,
        "num_experts_per_tok": sizes.topk, "expert_dtype": "fp4", "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 1.5, "swiglu_limit": 10.0,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "num_attention_heads": 64, "num_key_value_heads": 1,
        "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8,
        "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "max_position_embeddings": 65536,
        "rope_theta": 10000, "compress_rope_theta": 160000,
        "rope_scaling": {
            "type": "yarn", "factor": 16, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1
        },
        "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False,
        "quantization_config": _BLOCK_FP8 | {"scale_fmt": "ue8m0", "ignored_layers": plain},
    }  # fmt: skip
    _save(folder, config, tensors)


FAMILIES: dict[str, Callable[[Path, Sizes], None]] = {
    "deepseek-v3": _in_block_fp8("deepseek_v3", _deepseek_v3),
    "deepseek-v3-bf16": _in_bf16("deepseek_v3", _deepseek_v3),
    "deepseek-v4": _write_deepseek_v4,
    "glm4": _in_block_fp8("glm4_moe", _glm4),
    "glm4-bf16": _in_bf16("glm4_moe", _glm4),
    "gpt-oss": _write_gpt_oss,
    "minimax-m2": _in_block_fp8("minimax_m2", _minimax_m2),
    "minimax-m2-bf16": _in_bf16("minimax_m2", _minimax_m2),
    "qwen3": _in_block_fp8("qwen3_moe", _qwen3),
    "qwen3-bf16": _in_bf16("qwen3_moe", _qwen3),
    **{f"qwen3-{encoding}": _qwen3_in(form) for encoding, form in FORMATS.items()},
}


def write_checkpoint(folder: Path, family: str, sizes: Sizes, seed: int = 0) -> Path:
    """`folder` must not exist yet."""
    folder.mkdir(parents=True)
    torch.manual_seed(seed)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        FAMILIES[family](folder, sizes)
    return folder
