"""Which of SGLang's engines and layers megamoe can serve. Each check raises UnsupportedError."""

from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel

from megamoe._native import BLOCK_K, BLOCK_ROWS
from megamoe._runtime.devices import resolve_device
from megamoe.integrations._plugin import UnsupportedError, as_unsupported
from megamoe.transports import topology

# The blocks that run their experts through SGLang's Mega MoE route alone. Others call DeepGEMM themselves.
_FORWARDS = ("DeepseekV2MoE.forward", "Qwen2MoeSparseMoeBlock.forward", "Qwen3MoeSparseMoeBlock.forward")
# Those that fill the parameters as a checkpoint has them, and only then let each layer process its own.
_LOAD_FORMATS = ("auto", "safetensors", "pt", "dummy", "instanttensor", "fastsafetensors", "runai_streamer")
# For some others, the loader pads a matrix, transposes it, or puts the ups before the gates.
_RUNNERS = ("triton", "deep_gemm")
_PLAIN_SWIGLU = {
    "activation": "silu",
    "is_gated": True,
    "apply_router_weight_on_input": False,
    "no_combine": False,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
}


def check_engine(load_format: str, group: dist.ProcessGroup, device: torch.device) -> None:
    """Every rank of `group` must call."""
    if not get_moe_a2a_backend().is_megamoe():
        raise UnsupportedError(f"its all-to-all is {get_moe_a2a_backend().value}; add --moe-a2a-backend megamoe")
    if load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"the load format {load_format} does not read a plain checkpoint; drop --load-format")
    moe, offload = get_exec().moe, get_exec().offload
    flags = {
        "--enable-lora": get_lora().enable_lora,
        "--elastic-ep-backend": moe.elastic_ep_backend,
        "--enable-w4a4-mxfp4-megamoe": moe.enable_w4a4_mxfp4_megamoe,
        "--cpu-offload-gb": offload.cpu_offload_gb > 0,
        "--offload-group-size": offload.offload_group_size > 0,
        "--dwdp-size": get_parallel().dwdp_size > 1,
    }
    for flag in (flag for flag, is_set in flags.items() if is_set):
        raise UnsupportedError(f"megamoe has nothing for {flag}; drop it")
    with as_unsupported():
        device = resolve_device(device)
    if reason := topology.why_unmappable(topology.survey(group, device)):
        raise UnsupportedError(
            f"{reason}, and the plug-in needs ranks that share memory; "
            "keep the expert-parallel group on one node, with --pp-size between nodes"
        )


def check_layer(block: torch.nn.Module, layer: Any) -> None:
    if type(block).forward.__qualname__ not in _FORWARDS:
        raise UnsupportedError(f"{type(block).__name__} runs its experts in a way of its own")
    if layer.params_dtype != torch.bfloat16:
        raise UnsupportedError(f"the model runs in {layer.params_dtype}; add --dtype bfloat16")
    if layer.moe_tp_size > 1:
        raise UnsupportedError(f"each expert is sharded over {layer.moe_tp_size} ranks; make --ep-size the --tp-size")
    if (runner := getattr(layer.runner_backend, "value", None)) not in _RUNNERS:
        raise UnsupportedError(f"its weights are loaded for the runner {runner}; add --moe-runner-backend triton")
    if getattr(layer.quant_method, "load_up_proj_weight_first", False):  # The flag decides that, and not the runner.
        raise UnsupportedError("its ups are loaded before its gates; add --moe-runner-backend triton")
    for name, plain in _PLAIN_SWIGLU.items():
        if (value := getattr(layer.moe_runner_config, name)) != plain:
            raise UnsupportedError(f"it has {name}={value!r}, which SGLang's Mega MoE route does not pass on")
    if layer.with_bias:
        raise UnsupportedError("its experts have biases, which SGLang's Mega MoE route does not pass on")


def encoding_loaded_by(method: Any) -> str:
    name, blocks = type(method).__name__, getattr(method, "weight_block_size", None)
    if name == "UnquantizedFusedMoEMethod":
        return "bf16"
    if name == "Fp8MoEMethod" and method.quant_config.is_checkpoint_fp8_serialized:
        if method.is_fp4_expert:
            return "mxfp4"
        if blocks == [BLOCK_ROWS, BLOCK_K] and not method.use_mxfp8:
            return "block_fp8"
    raise UnsupportedError(
        f"SGLang loads its experts with {name} ({f'blocks of {blocks}' if blocks else 'no blocks of scales'}); "
        "serve a checkpoint in BF16, in FP8 blocks of 128 x 128, or in DeepSeek V4's MXFP4"
    )
