"""vLLM's Mega MoE layer, `DeepGemmMegaMoEExperts`, on megamoe.

As in vLLM's own, the parameters are always in the kernel's layout, and each tensor of a checkpoint goes straight
into them. So every kind of reload, and `load_weights` alone, replaces them in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe import DeepGemmMegaMoEExperts
from vllm.model_executor.model_loader.reload.trace import TraceTensor
from vllm.model_executor.utils import set_weight_attrs

import megamoe
from megamoe._native import BLOCK_K
from megamoe._runtime.checks import Pair, check_choice, check_features
from megamoe._runtime.tags import tag_for
from megamoe.formats.packed import WeightShape, layer_shapes
from megamoe.integrations._plugin import UnsupportedError, as_unsupported
from megamoe.integrations.vllm import activations, mega_routing
from megamoe.integrations.vllm.buffers import LayerBuffers, Sizes
from megamoe.integrations.vllm.encodings import Encoding, encoding_of_mega_format
from megamoe.integrations.vllm.refusals import check_engine, refuse
from megamoe.integrations.vllm.shared_expert import fusable_weights

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
_ROUTED, _SHARED = ("w13", "w2"), ("shared_l1", "shared_l2")
_SHARED_EXPERT = "shared_experts"
_DUMMY_BYTE = 0x3A  # Random bytes are not packed weights. This one is a modest code, offset and part of a scale.


class MegaMoEExperts(DeepGemmMegaMoEExperts):  # type: ignore[misc]
    """Inherits the checkpoint names, the expert map and the load balancer's hooks."""

    model_class: type = DeepGemmMegaMoEExperts  # what the model asked for
    scale_name = "weight_scale"

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        torch.nn.Module.__init__(self)  # The parent's would check for DeepGEMM, and make weights in its layout.
        try:
            self._set_up(vllm_config, **options)
        except UnsupportedError as reason:
            refuse(options.get("prefix", ""), reason)
            self.__class__ = self.model_class
            DeepGemmMegaMoEExperts.__init__(self, vllm_config, **options)

    def _set_up(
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
        layers, group = vllm_config.compilation_config.static_forward_context, get_ep_group().cpu_group
        if prefix in layers:
            raise ValueError(f"prefix is {prefix!r}, which another layer has; give each its own")
        self.prefix, self.activation, self.fast_math, self.top_k = prefix, activation, fast_math, top_k
        self._tag = tag_for(prefix)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.num_experts, self.num_local_experts = num_experts, num_local_experts
        self.num_logical_experts = num_logical_experts or num_experts
        self.experts_start_idx, self.experts_end_idx = experts_start_idx, experts_start_idx + num_local_experts
        self.max_num_tokens = max_num_tokens or vllm_config.scheduler_config.max_num_batched_tokens
        self.shared_spec, self.l2_input_scale, self.eplb_state = None, l2_input_scale, EplbLayerState()
        self.capture_fn: Callable[[torch.Tensor], None] | None = None

        self.weight_format, encoding = self._choose_format(weight_format)
        self.encoding, self._activation = encoding.name, activations.of_mega_layer(activation)
        self._check_supported(vllm_config)
        check_engine(vllm_config, group)
        sizes = Sizes(num_experts, self.max_num_tokens, top_k, hidden_size, intermediate_size)
        self._symm_buffers_of_layer = LayerBuffers(vllm_config, group, sizes)
        shared = self._choose_shared_expert(shared_experts)
        self.num_shared_experts = -(-shared[0] // intermediate_size) if shared else 0

        # Nothing below refuses the layer.
        self._register(_ROUTED, layer_shapes(num_local_experts, hidden_size, intermediate_size), encoding)
        if shared:
            self._register(_SHARED, layer_shapes(1, hidden_size, shared[0]), shared[1])
        self._waiting: dict[tuple[int | str, str], dict[bool, torch.Tensor]] = {}
        self._skip_layerwise_reload = True  # That would move the parameters to the meta device.
        self._router_masks_padding = mega_routing.let_router_mask_padding(vllm_config)
        layers[prefix] = self

    def _choose_format(self, weight_format: Any) -> tuple[Any, Encoding]:
        return weight_format, encoding_of_mega_format(weight_format.name)

    def _choose_shared_expert(self, mlp: torch.nn.Module | None) -> tuple[int, Encoding] | None:
        """Its intermediate size and encoding, if it is fused. Otherwise the model passes it to each call."""
        if mlp is None:
            return None
        try:
            intermediate, stored = fusable_weights(mlp, self.hidden_size, self._symm_buffers_of_layer.tokens)
            self._symm_buffers_of_layer.make_room_for_shared_expert(intermediate)
        except UnsupportedError:
            return None
        return intermediate, stored.encoding

    def _check_supported(self, config: Any) -> None:
        with as_unsupported():
            check_features(f"hidden_size of {self.prefix}", self.hidden_size)
            check_features(f"intermediate_size of {self.prefix}", self.intermediate_size)
        other_layer = "drop --moe-backend deep_gemm_mega_moe"
        if getattr(config.weight_transfer_config, "backend", None) == "sharded_rdt":
            raise UnsupportedError(f"sharded_rdt would copy stored weights over packed ones; {other_layer}")
        is_padded = self.hidden_size % BLOCK_K or self.intermediate_size % BLOCK_K
        if is_padded and getattr(config.model_config, "enable_sleep_mode", False):
            raise UnsupportedError(f"sleep would discard the zeros that pad its sizes to {BLOCK_K}; {other_layer}")

    def _register(self, stems: Sequence[str], shapes: Sequence[WeightShape], encoding: Encoding) -> None:
        loader = self.weight_loader if stems == _ROUTED else self.shared_weight_loader
        for stem, shape in zip(stems, shapes, strict=True):
            zeros = shape.zeros(torch.get_default_device(), encoding.name)
            blocks, row_scales = (torch.nn.Parameter(part, requires_grad=False) for part in zeros)
            set_weight_attrs(blocks, {"weight_loader": loader, "dummy_weight_value": _DUMMY_BYTE})
            set_weight_attrs(row_scales, {"weight_loader": loader})
            self.register_parameter(f"{stem}_weight", blocks)
            self.register_parameter(f"{stem}_{self.scale_name}", row_scales)

    def _kernel_weights(self, name: str) -> Pair:
        return getattr(self, f"{name}_weight"), getattr(self, f"{name}_{self.scale_name}")

    def weight_loader(
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        check_choice("shard_id", shard_id, list(_PROJECTIONS))
        slots = self._map_global_expert_id(expert_id)
        is_ours = bool(slots) and ("w2_" if shard_id == "w2" else "w13_") in weight_name
        if is_ours:
            self._load(param, loaded_weight, weight_name, expert_id, shard_id, slots)
        return is_ours if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def shared_weight_loader(self, param: torch.nn.Parameter, loaded_weight: torch.Tensor, weight_name: str) -> None:
        words = weight_name.split(".")
        for shard_id, projection in _PROJECTIONS.items():
            if shard_id in words or f"{projection}_proj" in words:
                return self._load(param, loaded_weight, weight_name, _SHARED_EXPERT, shard_id, [0])
        raise ValueError(f"{weight_name} names no projection of the shared expert; expected one of w1, w2 and w3")

    def _load(
        self, param: torch.Tensor, loaded: torch.Tensor, name: str, expert: int | str, shard_id: str, slots: list[int]
    ) -> None:
        """Codes and scales come in separate calls, and packing needs both, so the first waits for the second."""
        # A copy, because a loader may reuse the tensor's memory for the next one.
        half = torch.empty(loaded.shape, dtype=loaded.dtype, device=param.device)
        if isinstance(loaded, TraceTensor):
            half.copy_(loaded)  # vLLM is planning an update. This tells it to send the tensor through the loader.
            return
        if param.is_meta or loaded.is_meta:
            raise ValueError(f"{name} or its parameter is on the meta device; load real weights into a real layer")
        halves = self._waiting.setdefault((expert, shard_id), {})
        halves["weight_scale" in name] = half.copy_(loaded)
        if len(halves) < 2:
            return
        del self._waiting[expert, shard_id]
        codes = halves[False].view(torch.uint8) if halves[False].dtype == torch.float4_e2m1fn_x2 else halves[False]
        up, down = map(self._kernel_weights, _SHARED if expert == _SHARED_EXPERT else _ROUTED)
        try:
            for slot in slots:
                megamoe.replace_expert(up, down, slot, _PROJECTIONS[shard_id], (codes, halves[True]))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.prefix}.{expert}.{shard_id}: {error}") from error

    def process_weights_after_loading(self) -> None:
        waiting, self._waiting = self._waiting, {}  # The next load must not be paired with what this one left.
        for (expert, shard_id), halves in waiting.items():
            raise ValueError(
                f"{self.prefix}.{expert}.{shard_id} was loaded without its "
                f"{'weight' if True in halves else self.scale_name}; load the two together"
            )

    def get_symm_buffer(self) -> megamoe.SymmBuffer:
        return self._symm_buffers_of_layer.current(self.w13_weight.device)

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
        if shared_experts is not None and self.has_fused_shared_experts:
            raise ValueError(f"shared_experts is given, but {self.prefix} has fused the shared expert; pass None")
        y: torch.Tensor
        if torch.compiler.is_compiling():
            y = torch.ops.megamoe.vllm_experts(hidden_states, topk_weights, topk_ids, self.prefix)
        else:
            y = self.run(hidden_states, topk_weights, topk_ids)
        return y if shared_experts is None else y.add_(shared_experts(hidden_states))

    def run(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        if self.capture_fn is not None:
            self.capture_fn(topk_ids)
        if not self._router_masks_padding:
            topk_ids = mega_routing.mask_padding(topk_ids)
        shared = [self._kernel_weights(stem) if self.has_fused_shared_experts else None for stem in _SHARED]
        return megamoe.moe(
            x,
            mega_routing.physical_ids(topk_ids, self.eplb_state),
            topk_weights,
            self.l1_weights,
            self.l2_weights,
            self.get_symm_buffer(),
            shared_l1_weights=shared[0],
            shared_l2_weights=shared[1],
            fast_math=self.fast_math,
            tag=self._tag,
            **self._activation.keywords(),
        )


@torch.library.custom_op("megamoe::vllm_experts", mutates_args=())
def _operator(x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, prefix: str) -> torch.Tensor:
    """It finds the buffer as it runs. vLLM keeps compiled graphs between processes, and runs one for both
    micro-batches, so a graph may not name a buffer.
    """
    y: torch.Tensor = get_forward_context().no_compile_layers[prefix].run(x, topk_weights, topk_ids)
    return y


@_operator.register_fake
def _(x: torch.Tensor, *arguments: object) -> torch.Tensor:
    return x.new_empty(x.shape)
