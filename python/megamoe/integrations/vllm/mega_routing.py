"""What lies between a model's gate and the Mega MoE layer: its top-k function, padding and the load balancer's map."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.router import base_router, grouped_topk_router
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

# Architectures whose top-k kernel can give padding rows the id -1. Those with a module must be asked to, there.
_MASKING_ROUTERS = {
    "DeepseekV4": None,
    "Qwen4Exp": None,
    "Kimi": "vllm.models.kimi_k3.nvidia.model",
    "Glm5Next": "vllm.models.glm5next.common.model",
}
_SLOTS_PER_PROGRAM = 256


class Routed(NamedTuple):
    """What a gate gives in place of logits, once megamoe's router does all its work."""

    results: tuple[torch.Tensor | None, ...]  # as the model's top-k function would return them


def passing_on_routed(top_k: Callable[..., object]) -> Callable[..., object]:
    """The top-k function, for a gate that may have routed already."""
    if hasattr(top_k, "passes_on_routed"):
        return top_k

    @functools.wraps(top_k)
    def choose(hidden_states: torch.Tensor, gating_output: object, *arguments: object, **options: object) -> object:
        if isinstance(gating_output, Routed):
            return gating_output.results
        return top_k(hidden_states, gating_output, *arguments, **options)

    vars(choose)["passes_on_routed"] = True
    return choose


def let_router_mask_padding(config: Any) -> bool:
    """Returns whether the model's router now does."""
    architecture = getattr(config.model_config, "architecture", None) or ""
    for family, module in _MASKING_ROUTERS.items():
        if architecture.startswith(family):
            if module in sys.modules:
                vars(sys.modules[module])["fused_grouped_topk"] = _grouped_topk_with_padding
            return True
    return False


@passing_on_routed
def _grouped_topk_with_padding(hidden_states: torch.Tensor, *arguments: object, **options: object) -> object:
    options.setdefault("is_padding", base_router.get_moe_padding_mask(len(hidden_states)))
    return grouped_topk_router.fused_grouped_topk(hidden_states, *arguments, **options)


def mask_padding(topk_ids: torch.Tensor) -> torch.Tensor:
    is_padding = base_router.get_moe_padding_mask(len(topk_ids))
    return topk_ids if is_padding is None else topk_ids.masked_fill(is_padding[:, None], -1)


def physical_ids(topk_ids: torch.Tensor, state: Any) -> torch.Tensor:
    """By the kernel that vLLM's routers use, which also records the load. Its wrapper would first convert 64-bit ids
    in a launch of their own. vLLM has no such kernel for the CPU, and maps nothing there.
    """
    table, slots = state.logical_to_physical_map, topk_ids.numel()
    if table is None or not topk_ids.is_cuda or slots == 0:
        return topk_ids
    physical = torch.empty_like(topk_ids, memory_format=torch.contiguous_format)
    base_router._eplb_map_and_record_i32_kernel[(-(-slots // _SLOTS_PER_PROGRAM),)](
        topk_ids_ptr=topk_ids.contiguous(),
        logical_replica_count_ptr=state.logical_replica_count.contiguous(),
        logical_to_physical_ptr=table.contiguous(),
        out_ids_ptr=physical,
        out_ptr=state.expert_load_view,
        record_enabled_ptr=state.should_record_tensor,
        num_unpadded_tokens_ptr=state.num_unpadded_tokens_tensors[dbo_current_ubatch_id()],
        num_logical_experts=len(state.logical_replica_count),
        map_slots=table.shape[1],
        out_size=len(state.expert_load_view),
        numel=slots,
        num_active_experts=topk_ids.shape[1],
        BLOCK_SIZE=_SLOTS_PER_PROGRAM,
    )
    return physical
