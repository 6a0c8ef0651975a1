"""One of SGLang's `FusedMoE` layers on megamoe. SGLang creates and loads its parameters, and runs the router."""

import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from sglang.srt.environ import envs

import megamoe
from megamoe._runtime.checks import Packed, parts_of
from megamoe._runtime.tags import tag_for
from megamoe.formats.table import ENCODINGS, tokens_for
from megamoe.integrations._plugin import SGLANG as settings
from megamoe.integrations._plugin import as_unsupported
from megamoe.integrations.sglang.refusals import encoding_loaded_by
from megamoe.transports.config import BufferConfig

CAPACITY = envs.SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK

# The layers own them, so that they end with the model.
_buffers: weakref.WeakValueDictionary[tuple[object, ...], megamoe.SymmBuffer] = weakref.WeakValueDictionary()


class Experts:
    """Raises UnsupportedError for a layer that it cannot serve, and changes none until `take_over`."""

    def __init__(self, layer: Any, group: dist.ProcessGroup) -> None:
        self.encoding = encoding_loaded_by(layer.quant_method)
        self._packing = ENCODINGS[self.encoding].first_packing
        self._group, self._tag = group, tag_for(layer.layer_name)
        self._sizes = (
            layer.num_experts,
            CAPACITY.get(),
            layer.top_k,
            layer.hidden_size,
            layer.intermediate_size_per_partition,
        )
        with as_unsupported():
            BufferConfig(group.size(), *self._sizes, "ue8m0", None).validate()
        self._buffer: megamoe.SymmBuffer | None = None
        self._is_packed = False

    def take_over(self, layer: Any) -> None:
        layer.megamoe = self
        layer.quant_method.process_weights_after_loading = self._pack
        layer.quant_method.apply = _refuse_other_kernels

    def _parameters(self, layer: Any, prefix: str) -> tuple[Any, ...]:
        names = ("weight",) if self._packing.facts.is_in_place else ("weight", "weight_scale_inv")
        return tuple(getattr(layer, f"{prefix}_{name}") for name in names)

    def _weights(self, layer: Any, prefix: str) -> Packed:
        first, *others = self._parameters(layer, prefix)
        weights: Packed = (first, others[0]) if others else first
        return weights

    @torch.no_grad()
    def _pack(self, layer: Any) -> None:
        """Into the layer's own parameters, whose slices the load balancer moves."""
        if self._is_packed or self._packing.facts.is_in_place:
            return
        for prefix in ("w13", "w2"):
            stored = self._weights(layer, prefix)
            megamoe.validate_weights(stored, self.encoding, f"{layer.layer_name}.{prefix}_weight")
            packed = megamoe.pack_weights(stored, gated=prefix == "w13", encoding=self.encoding)
            for parameter, part in zip(self._parameters(layer, prefix), parts_of(packed), strict=True):
                parameter.data, parameter.weight_loader = part, _refuse_loading
        self._is_packed = True

    def buffer(self, layer: Any) -> megamoe.SymmBuffer:
        """The first call for each set of sizes involves every rank."""
        if self._buffer is None:
            device, token_dtype = layer.w2_weight.device, tokens_for(self._packing).dtype
            key = self._group, device, self._sizes, token_dtype
            if (buffer := _buffers.get(key)) is None:
                _buffers[key] = buffer = megamoe.get_symm_buffer_for_mega_moe(
                    self._group,
                    *self._sizes,
                    device,
                    settings.timeout_s(),
                    transport="symmetric",
                    token_dtype=token_dtype,
                )
            self._buffer = buffer
        return self._buffer

    def run(
        self, layer: Any, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, load: torch.Tensor | None
    ) -> torch.Tensor:
        return megamoe.moe(
            x,
            topk_ids,
            topk_weights,
            self._weights(layer, "w13"),
            self._weights(layer, "w2"),
            self.buffer(layer),
            cumulative_local_expert_recv_stats=load,
            activation_clamp=layer.moe_runner_config.swiglu_limit,
            tag=self._tag,
        )


def served(layer: object) -> Experts | None:
    return getattr(layer, "megamoe", None)


def raise_if_failed() -> None:
    """Of the calls that the device has run so far. It reads host memory, and does not wait."""
    try:
        for buffer in list(_buffers.values()):
            buffer.native()
    except megamoe.CallFailedError as error:
        raise megamoe.CallFailedError(settings.with_remedy(error)) from None


def _refuse_other_kernels(*arguments: object, **options: object) -> NoReturn:
    raise RuntimeError(
        "SGLang has left its Mega MoE route for a layer that megamoe serves, and its other kernels cannot read the "
        f"weights; drop the flags that choose a MoE kernel, or unset {settings.SWITCH}"
    )


def _refuse_loading(*arguments: object, **options: object) -> NoReturn:
    raise RuntimeError("megamoe has packed these experts, so loading cannot replace them; restart the engine")
