"""A recipe for SGLang 1.0.1: serves DeepSeek V4's MXFP4 experts with megamoe on Hopper. See docs/engines.md.

Put this file in a package of your own, with this entry point:

    [project.entry-points."sglang.srt.plugins"]
    megamoe = "your_package.sglang_plugin:register"

Then start SGLang with `--moe-a2a-backend megamoe`, which is SGLang's own name for its Mega MoE route.
"""

import functools
from typing import Any

import megamoe
import torch
import torch.distributed as dist

ROUTE = "sglang.srt.layers.moe.mega_moe"


def build_weights(experts: Any) -> None:
    """Packs into the layer's own parameters, whose slices the load balancer moves."""
    if getattr(experts, "_mega_moe_weights_built", False):
        return
    parameters = (experts.w13_weight, experts.w13_weight_scale_inv), (experts.w2_weight, experts.w2_weight_scale_inv)
    for pair, packed in zip(parameters, megamoe.transform_weights_for_mega_moe(*parameters), strict=True):
        for parameter, data in zip(pair, packed, strict=True):
            parameter.data = data
    experts.mega_l1_weights, experts.mega_l2_weights = parameters
    experts._mega_moe_weights_built = True


def is_ready(experts: Any) -> bool:
    return bool(experts._mega_moe_weights_built)


@functools.cache
def _make_buffer(group: dist.ProcessGroup, *sizes: int) -> megamoe.SymmBuffer:
    num_experts, capacity, topk, hidden, intermediate = sizes
    return megamoe.get_symm_buffer_for_mega_moe(group, num_experts, capacity, topk, hidden, intermediate)


def get_buffer(
    group: dist.ProcessGroup,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    num_shared_experts: int = 0,
    *,
    mma_type: str,
    activation: str = "swiglu",
) -> megamoe.SymmBuffer:
    if (mma_type, num_shared_experts) != ("fp8xfp4", 0):
        raise NotImplementedError(
            f"mma_type is {mma_type!r} with {num_shared_experts} fused shared experts, and this recipe runs routed "
            "MXFP4 experts; leave this plug-in out of SGLANG_PLUGINS"
        )
    return _make_buffer(group, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden)


def run_experts(
    experts: Any,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    *,
    hidden_size: int,
    intermediate_size: int,
    top_k: int,
    num_tokens: int,
    activation_clamp: float | None = None,
    routed_scaling_factor: float = 1.0,
    activation: str = "swiglu",
    buf: megamoe.SymmBuffer | None = None,
    eplb_load_row: torch.Tensor | None = None,
    min_reserved_num_sms: int = 0,
    **blackwell_options: object,
) -> torch.Tensor:
    from sglang.srt.layers.moe.mega_moe import mega_moe_symm_buffer

    if used := [name for name, value in blackwell_options.items() if value]:
        raise NotImplementedError(f"SGLang passed {used}, which megamoe does not support; turn those features off")
    buffer = buf or mega_moe_symm_buffer(
        experts, hidden_size=hidden_size, intermediate_size=intermediate_size, top_k=top_k
    )
    if topk_ids is None or topk_weights is None:  # An idle rank, which must still call.
        topk_ids, topk_weights = buffer.topk_idx[:0], buffer.topk_weights[:0]
    if routed_scaling_factor != 1.0:
        topk_weights = topk_weights.float() * routed_scaling_factor
    return megamoe.moe(
        hidden_states[:num_tokens],
        topk_ids[:num_tokens],
        topk_weights[:num_tokens],
        experts.mega_l1_weights,
        experts.mega_l2_weights,
        buffer,
        cumulative_local_expert_recv_stats=eplb_load_row,
        activation=activation,
        activation_clamp=activation_clamp,
        tag=getattr(experts, "layer_id", 0),
    )


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{ROUTE}.build_mega_moe_experts_weights", build_weights, HookType.REPLACE)
    HookRegistry.register(f"{ROUTE}.is_mega_moe_experts_ready", is_ready, HookType.REPLACE)
    HookRegistry.register(f"{ROUTE}._get_mega_moe_symm_buffer", get_buffer, HookType.REPLACE)
    HookRegistry.register(f"{ROUTE}.run_mega_routed_experts", run_experts, HookType.REPLACE)
