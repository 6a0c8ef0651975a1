"""vLLM's Mega MoE experts layer, on megamoe. It is written for vLLM 0.35.0."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import vllm
from vllm import envs
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe import MEGA_MOE_MXFP4, DeepGemmMegaMoEExperts
from vllm.model_executor.layers.fused_moe.router.base_router import eplb_map_to_physical_and_record
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

import megamoe
from megamoe._activation import make_activation
from megamoe._checks import Pair, check_choice, check_features
from megamoe._devices import require_supported
from megamoe.integrations.vllm import SWITCH
from megamoe.weights import layer_shapes

TESTED_VERSION = "0.35.0"

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_DUMMY_BYTE = 0x5A  # Random bytes are not packed weights: some would decode to NaN.
_REMEDY = f"unset {SWITCH} to serve this model with vLLM's own kernel"

logger = init_logger("vllm.megamoe")


class MegaMoEExperts(DeepGemmMegaMoEExperts):  # type: ignore[misc]
    """Inherits the checkpoint names, the expert map and the load balancer's hooks. The shared expert stays in vLLM."""

    _buffers_by_size: ClassVar[dict[tuple[object, ...], megamoe.SymmBuffer]] = {}

    def __init__(
        self,
        vllm_config: Any,
        *,
        num_experts: int,
        num_local_experts: int,
        experts_start_idx: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        activation: Any,
        weight_format: Any,
        shared_experts: torch.nn.Module | None = None,
        num_logical_experts: int | None = None,
        fast_math: bool = True,
        max_num_tokens: int | None = None,
        l2_input_scale: float | None = None,
        prefix: str = "",
    ) -> None:
        torch.nn.Module.__init__(self)  # The parent's would check for DeepGEMM, and make weights in its layout.
        _check_supported(vllm_config, prefix, activation, weight_format)
        check_features(f"hidden_size of {prefix}", hidden_size)
        check_features(f"intermediate_size of {prefix}", intermediate_size)
        layers = vllm_config.compilation_config.static_forward_context
        if prefix in layers:
            raise ValueError(f"prefix is {prefix!r}, which another layer has; give each its own")

        self.prefix, self.weight_format, self.activation, self.fast_math = prefix, weight_format, activation, fast_math
        self.top_k, self.hidden_size, self.intermediate_size = top_k, hidden_size, intermediate_size
        self.num_experts, self.num_local_experts = num_experts, num_local_experts
        self.num_logical_experts = num_logical_experts or num_experts
        self.experts_start_idx, self.experts_end_idx = experts_start_idx, experts_start_idx + num_local_experts
        self.max_num_tokens = max_num_tokens or vllm_config.scheduler_config.max_num_batched_tokens
        self.num_shared_experts, self.shared_spec, self.l2_input_scale = 0, None, l2_input_scale
        self.capture_fn: Callable[[torch.Tensor], None] | None = None
        self.eplb_state = EplbLayerState()
        self._halves: dict[tuple[int, str], dict[bool, torch.Tensor]] = {}

        device = torch.get_default_device()
        for name, shape in zip(
            ("w13", "w2"), layer_shapes(num_local_experts, hidden_size, intermediate_size), strict=True
        ):
            blocks, row_scales = (torch.nn.Parameter(part, requires_grad=False) for part in shape.zeros(device))
            require_supported(f"the device of {prefix}", blocks.device)
            set_weight_attrs(blocks, {"weight_loader": self.weight_loader, "dummy_weight_value": _DUMMY_BYTE})
            set_weight_attrs(row_scales, {"weight_loader": self.weight_loader})
            self.register_parameter(f"{name}_weight", blocks)
            self.register_parameter(f"{name}_weight_scale", row_scales)
        layers[prefix] = self
        logger.info_once("Serving the routed experts with megamoe %s.", megamoe.__version__)

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """Codes and scales come in separate calls, and packing needs both, so the first waits for the second."""
        check_choice("shard_id", shard_id, list(_PROJECTIONS))
        slots = self._map_global_expert_id(expert_id)
        is_ours = bool(slots) and ("w2_" if shard_id == "w2" else "w13_") in weight_name
        if is_ours:
            if param.is_meta or loaded_weight.is_meta:
                raise NotImplementedError(
                    f"{weight_name} is on the meta device, as in a layerwise reload, and megamoe packs weights in "
                    f"place; reload with the model's load_weights, or {_REMEDY}"
                )
            halves = self._halves.setdefault((expert_id, shard_id), {})
            # A copy, because a loader may reuse the tensor's memory for the next one.
            halves[weight_name.endswith("weight_scale")] = loaded_weight.to(param.device, copy=True)
            if len(halves) == 2:
                del self._halves[expert_id, shard_id]
                self._pack(slots, expert_id, shard_id, (halves[False].view(torch.uint8), halves[True]))
        return is_ours if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _pack(self, slots: list[int], expert_id: int, shard_id: str, weights: Pair) -> None:
        try:
            for slot in slots:
                megamoe.replace_expert(self.l1_weights, self.l2_weights, slot, _PROJECTIONS[shard_id], weights)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.prefix}.{expert_id}.{shard_id}: {error}") from error

    def process_weights_after_loading(self) -> None:
        for (expert_id, shard_id), halves in self._halves.items():
            raise ValueError(
                f"{self.prefix}.{expert_id}.{shard_id} was loaded without its "
                f"{'weight' if True in halves else 'weight_scale'}; load the two together"
            )

    def get_symm_buffer(self) -> megamoe.SymmBuffer:
        """Made in the first call, which vLLM's memory profile makes before it captures any graph."""
        group, device = get_ep_group().cpu_group, self.w13_weight.device
        sizes = self.num_experts, self.max_num_tokens, self.top_k, self.hidden_size, self.intermediate_size
        key = (group, device, *sizes)
        if key not in self._buffers_by_size:
            # Across nodes, "auto" would send the tokens over this group, which is gloo.
            buffer = megamoe.get_symm_buffer_for_mega_moe(group, *sizes, device, transport="symmetric")
            self._buffers_by_size[key] = buffer
        return self._buffers_by_size[key]

    def get_block_m(self, num_tokens: int) -> int:
        """vLLM warms up one batch for each value, and one kernel serves every batch."""
        return 0

    def forward(
        self,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: torch.nn.Module | None = None,
    ) -> torch.Tensor:
        if self.capture_fn is not None:
            self.capture_fn(topk_ids)
        y = megamoe.moe(
            hidden_states,
            self._physical_ids(topk_ids),
            topk_weights,
            self.l1_weights,
            self.l2_weights,
            self.get_symm_buffer(),
            activation=self.activation.name,
            activation_clamp=self.activation.clamp,
            activation_alpha=self.activation.alpha,
            activation_beta=self.activation.beta,
            fast_math=self.fast_math,
        )
        return y if shared_experts is None else y.add_(shared_experts(hidden_states))

    def _physical_ids(self, topk_ids: torch.Tensor) -> torch.Tensor:
        if envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available():
            is_padding = get_forward_context().is_padding
            if is_padding is not None:
                topk_ids = torch.where(is_padding[: len(topk_ids), None], -1, topk_ids)
        state = self.eplb_state
        if state.logical_to_physical_map is not None:
            topk_ids = eplb_map_to_physical_and_record(
                topk_ids,
                state.expert_load_view,
                state.logical_to_physical_map,
                state.logical_replica_count,
                state.should_record_tensor,
                state.num_unpadded_tokens_tensors[dbo_current_ubatch_id()],
            )
        return topk_ids


def _check_supported(vllm_config: Any, prefix: str, activation: Any, weight_format: Any) -> None:
    if weight_format.routed != MEGA_MOE_MXFP4.routed:
        raise NotImplementedError(f"{prefix} has {weight_format.name} experts, and this plug-in loads MXFP4; {_REMEDY}")
    make_activation(activation.name, activation.clamp, True, activation.alpha, activation.beta)
    if vllm_config.parallel_config.use_ubatching:
        raise NotImplementedError(
            "microbatching is on, and a megamoe buffer takes one call at a time; drop --enable-dbo and --ubatch-size"
        )


def take_over() -> None:
    """Makes DeepGemmMegaMoEExperts(...) build ours. Models import that name, so replacing it would miss some."""
    if vllm.__version__.partition("+")[0] != TESTED_VERSION:
        warnings.warn(f"megamoe's plug-in is tested with vLLM {TESTED_VERSION}, not {vllm.__version__}", stacklevel=2)

    def create(kind: type, *arguments: object, **options: object) -> MegaMoEExperts:
        if kind not in (DeepGemmMegaMoEExperts, MegaMoEExperts):
            raise NotImplementedError(
                f"{kind.__name__} changes vLLM's layer in ways that megamoe would drop; {_REMEDY}"
            )
        return object.__new__(MegaMoEExperts)

    DeepGemmMegaMoEExperts.__new__ = staticmethod(create)
