"""vLLM's generic MoE layer, `RoutedExperts`, on megamoe.

The layer's quantization method still creates the parameters, and vLLM's loaders fill them. A mixin replaces what
comes after: packing, and the call. vLLM's router has by then masked padding and applied the load balancer's map.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_ep_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

import megamoe
from megamoe._runtime.checks import Packed
from megamoe._runtime.tags import tag_for
from megamoe.formats.packed import layer_shapes
from megamoe.integrations._plugin import VLLM as settings
from megamoe.integrations._plugin import UnsupportedError
from megamoe.integrations.vllm import activations
from megamoe.integrations.vllm.buffers import LayerBuffers, Sizes
from megamoe.integrations.vllm.encodings import stored_by
from megamoe.integrations.vllm.parameters import Projection
from megamoe.integrations.vllm.refusals import check_engine, refuse

# A subclass that replaces one of these computes something else than megamoe would.
_ARITHMETIC = ("forward_modular", "forward_monolithic", "_get_quant_method")


class Megamoe:
    """Stands for the modular kernel that vLLM looks for. Finding one, it gathers no tokens from other ranks."""

    can_overlap_shared_experts = is_monolithic = False
    prepare_finalize = None
    fused_experts = SimpleNamespace(consumes_expert_mask=False)

    def output_is_reduced(self) -> bool:
        """Ranks that have the same tokens each return a part, for vLLM to add up as it does for its own kernels."""
        return False

    def supports_precomputed_routing(self) -> bool:
        return False


class ServedMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Comes before a quantization method of vLLM in the bases of a class."""

    supports_eplb = supports_pre_processed_weights = True
    is_monolithic = accepts_quantized_input = skip_forward_padding = has_unpadded_output = False
    topk_indices_dtype = None  # Either width will do.

    def take_over(self, experts: "Experts") -> None:
        self.megamoe = experts
        self.moe_kernel, self.experts_cls = Megamoe(), Megamoe  # vLLM's log of back ends prints the second's name.

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: object, moe_parallel_config: object
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: torch.nn.Module, *arguments: object, **options: object) -> None:
        super().create_weights(layer, *arguments, **options)
        for projection in self.megamoe.projections:
            projection.prepare(layer, get_current_vllm_config())
        # A layerwise reload packs a layer once it has counted enough values, and gate and up both write this one.
        scale = getattr(layer, "w13_input_scale", None)
        if scale is not None and scale.dim() == 1 and self.megamoe.activation.is_gated:
            scale.weight_loader_numel = 2 * scale.numel()

    def process_weights_after_loading(self, layer: Any) -> None:
        # GPTQ's tools write biases of zero, so its method has room for them in any model.
        for name in () if layer.moe_config.has_bias else sorted(layer._loaded_expert_biases):
            if getattr(layer, name).any():
                raise UnsupportedError(
                    f"{layer.layer_name}.{name} is not zero, but the model has no biases; unset {settings.SWITCH}"
                )
        for projection in self.megamoe.projections:
            projection.pack(layer, f"{layer.layer_name}.{projection.prefix}weight")

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        return None

    def apply(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A shared expert that is not fused is run and added by vLLM."""
        if self.megamoe.shared and shared_experts_input is not None:
            raise UnsupportedError(f"megamoe has fused the shared expert of {layer.layer_name}, which has other inputs")
        return self.megamoe.run(layer, x, topk_ids, topk_weights)


class Experts:
    """What megamoe knows of one layer. It raises UnsupportedError for a layer that it cannot serve."""

    def __init__(self, layer: Any, method: Any) -> None:
        config, moe = get_current_vllm_config(), layer.moe_config
        stored = stored_by(method)
        _check_layer(layer)
        self.encoding, self.activation = stored.encoding.name, activations.of_generic_layer(moe)
        is_interleaved = activations.interleaves_rows(moe)
        if is_interleaved and stored.encoding.mega_format != "mxfp4":
            raise UnsupportedError(
                f"its gate and up rows alternate, which megamoe undoes in mxfp4 but not {self.encoding}"
            )
        up, down = layer_shapes(moe.num_local_experts, moe.hidden_dim, moe.intermediate_size, self.activation.is_gated)
        self.projections = Projection(stored, "w13_", up, is_interleaved), Projection(stored, "w2_", down)
        self.shared: tuple[Any, ...] = ()  # the two linear layers, once shared_expert.py has fused them

        # The tensor-parallel ranks have the same tokens, unless sequence parallelism deals those out.
        self.num_copies = moe.ep_size // (moe.dp_size * moe.pcp_size * moe.sp_size)
        self.exchanges_tokens = self.num_copies < moe.ep_size
        self._copy = get_tensor_model_parallel_rank() if self.num_copies > 1 else 0
        self._tag = tag_for(layer.layer_name)
        self._first_expert = moe.ep_rank * moe.num_local_experts
        group = get_ep_group().cpu_group if self.exchanges_tokens else None
        check_engine(config, group)

        most_tokens = max(moe.max_num_tokens, moe.max_capture_size or 0)
        if self.exchanges_tokens:
            experts, capacity = moe.num_experts, -(-most_tokens // (moe.sp_size * self.num_copies))
        else:
            experts, capacity = moe.num_local_experts, most_tokens
        sizes = Sizes(experts, capacity, moe.experts_per_token, moe.hidden_dim, moe.intermediate_size)
        self.buffers = LayerBuffers(config, group, sizes, stored.tokens)

    def run(self, layer: Any, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if self.num_copies == 1:
            return self._call(layer, x, topk_ids, topk_weights)
        if not self.exchanges_tokens:
            # Every rank has every token, and runs its own experts. The others' ids fall out of range, so are unused.
            return self._call(layer, x, topk_ids - self._first_expert, topk_weights)
        share = -(-len(x) // self.num_copies)
        own, y = slice(self._copy * share, (self._copy + 1) * share), x.new_zeros(x.shape)
        self._call(layer, x[own], topk_ids[own], topk_weights[own], out=y[own])
        return y

    def _call(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        up, down = self.projections
        shared: list[Packed | None] = [linear.quant_method.packed(linear) for linear in self.shared] or [None, None]
        has_bias = layer.moe_config.has_bias
        return megamoe.moe(
            x,
            topk_ids,
            topk_weights,
            up.packed(layer),
            down.packed(layer),
            self.buffers.current(x.device),
            l1_bias=layer.w13_bias if has_bias else None,
            l2_bias=layer.w2_bias if has_bias else None,
            shared_l1_weights=shared[0],
            shared_l2_weights=shared[1],
            out=out,
            tag=self._tag,
            **self.activation.keywords(),
        )


def _check_layer(layer: Any) -> None:
    moe = layer.moe_config
    if moe.tp_size > 1:
        raise UnsupportedError(f"each expert is sharded over {moe.tp_size} ranks; add --enable-expert-parallel")
    if moe.ep_size not in (1, get_ep_group().world_size):
        raise UnsupportedError(f"its experts are on {moe.ep_size} of the {get_ep_group().world_size} ranks")
    if moe.num_experts % moe.ep_size:
        raise UnsupportedError(
            f"{moe.ep_size} ranks cannot hold equal shares of {moe.num_experts} experts; "
            f"add --enable-eplb --eplb-config.num_redundant_experts {-moe.num_experts % moe.ep_size}"
        )
    if moe.ep_size > 1 and layer.expert_placement_strategy != "linear":
        raise UnsupportedError(
            f"its experts are placed {layer.expert_placement_strategy}; use --expert-placement-strategy linear"
        )
    if layer.apply_router_weight_on_input:
        raise UnsupportedError("it weights an expert's input, and megamoe weights the output")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise UnsupportedError("vLLM has put its shared expert among the routed ones")
    changed = [name for name in _ARITHMETIC if getattr(type(layer), name) is not getattr(RoutedExperts, name)]
    if changed or type(moe) is not FusedMoEConfig:
        raise UnsupportedError(f"{type(layer).__name__} changes vLLM's layer in ways that megamoe would drop")


def _without_a_kernel(get_method: Callable[[], Any]) -> Any:
    """None of vLLM's own kernels need suit the layer."""
    try:
        with skip_checkpoint_backend_selection():
            return get_method()
    except AssertionError as error:  # As for compressed-tensors' INT4 with a scale for each row.
        raise UnsupportedError(f"vLLM loads such experts only for a kernel of its own ({error!r})") from error


@functools.cache
def _served_class(kind: type) -> type:
    """It keeps the name, by which vLLM's loaders tell the methods apart."""
    return type(kind.__name__, (ServedMethod, kind), {})


def install() -> None:
    """It changes the class itself. vLLM's registry of replacements goes by name, and would miss gpt-oss's subclass."""
    get_quant_method, weight_loader = RoutedExperts._get_quant_method, RoutedExperts.weight_loader

    @functools.wraps(get_quant_method)
    def get_served_method(layer: Any, prefix: str, quant_config: object, moe_config: object) -> object:
        try:
            method = _without_a_kernel(functools.partial(get_quant_method, layer, prefix, quant_config, moe_config))
            experts = Experts(layer, method)
        except UnsupportedError as reason:
            refuse(prefix, reason)
            return get_quant_method(layer, prefix, quant_config, moe_config)
        kind: type = type(method)
        method.__class__ = _served_class(kind)
        method.take_over(experts)
        return method

    @functools.wraps(weight_loader)
    def load_unless_packed(self: Any, param: torch.Tensor, *arguments: object, **options: object) -> object:
        projections = self.quant_method.megamoe.projections if isinstance(self.quant_method, ServedMethod) else ()
        if any(projection.has_packed(self, param) for projection in projections):
            raise RuntimeError(
                f"megamoe has packed the weights of {self.layer_name}, so load_weights alone cannot replace them; "
                "call the worker's reload_weights, or put it between vLLM's start_reload and finish_reload"
            )
        return weight_loader(self, param, *arguments, **options)

    RoutedExperts._get_quant_method, RoutedExperts.weight_loader = get_served_method, load_unless_packed
