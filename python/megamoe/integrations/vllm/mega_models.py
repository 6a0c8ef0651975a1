"""Makes a model that asks for vLLM's Mega MoE layer, or for a subclass of it, get megamoe's.

A subclass keeps its own constructor and its names for a checkpoint's tensors. An adapter before it in the bases
undoes what it does for DeepGEMM's sake.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe import (
    MEGA_MOE_FP8_BLOCK_SM90,
    MEGA_MOE_MXFP8,
    DeepGemmMegaMoEExperts,
)

from megamoe.integrations._plugin import UnsupportedError
from megamoe.integrations.vllm.encodings import Encoding, encoding_of_mega_format
from megamoe.integrations.vllm.mega_layer import MegaMoEExperts
from megamoe.integrations.vllm.refusals import refuse


class _Glm5Next:
    """Its loaders stage the block scales for DeepGEMM, and it builds no MLP for the shared expert."""

    scale_name = "weight_scale_inv"
    weight_loader = MegaMoEExperts.weight_loader
    shared_weight_loader = MegaMoEExperts.shared_weight_loader

    def _choose_format(self: Any, weight_format: Any) -> tuple[Any, Encoding]:
        if self.weight_block_size is not None:  # On Blackwell it asks for MXFP8, and would round the weights.
            weight_format = MEGA_MOE_FP8_BLOCK_SM90
        encoding = encoding_of_mega_format(weight_format.name)
        if self.weight_block_size != encoding.block_size:
            raise UnsupportedError(f"its scales are for blocks of {self.weight_block_size}")
        return weight_format, encoding

    def _choose_shared_expert(self: Any, mlp: torch.nn.Module | None) -> tuple[int, Encoding] | None:
        intermediate = self._num_fused_shared_experts * self.intermediate_size
        self._symm_buffers_of_layer.make_room_for_shared_expert(intermediate)
        return (intermediate, encoding_of_mega_format(self.weight_format.name)) if intermediate else None

    def finalize_block_fp8_weights(self: Any) -> None:
        self.process_weights_after_loading()


class _Qwen4Exp:
    """It rounds block FP8 to MXFP8 as it loads, unless the layer's format has the name of the checkpoint's."""

    def __init__(self, vllm_config: Any, checkpoint_format: str, **options: object) -> None:
        self.checkpoint_format = checkpoint_format
        super().__init__(vllm_config, checkpoint_format, **options)  # type: ignore[call-arg]

    def _choose_format(self, weight_format: Any) -> tuple[Any, Encoding]:
        if (self.checkpoint_format, weight_format) == ("fp8_block", MEGA_MOE_MXFP8):
            exact = MEGA_MOE_FP8_BLOCK_SM90
            return replace(exact, name=self.checkpoint_format), encoding_of_mega_format(exact.name)
        return weight_format, encoding_of_mega_format(weight_format.name)


_ADAPTERS = {"Glm5NextMegaMoEExperts": _Glm5Next, "Qwen4ExpMegaMoEExperts": _Qwen4Exp}
# Any other method could read or write the parameters as if they had DeepGEMM's layout.
_HARMLESS_METHODS = {"__init__", "load_weights"}


@functools.cache
def _served_class(kind: type) -> type | None:
    if kind is DeepGemmMegaMoEExperts:
        return MegaMoEExperts
    if issubclass(kind, MegaMoEExperts):
        return kind
    if adapter := _ADAPTERS.get(kind.__name__):
        return type(kind.__name__, (adapter, kind, MegaMoEExperts), {"model_class": kind})
    subclasses = kind.__mro__[: kind.__mro__.index(DeepGemmMegaMoEExperts)]
    methods = {name for each in subclasses for name, member in vars(each).items() if hasattr(member, "__get__")}
    return type(kind.__name__, (kind, MegaMoEExperts), {"model_class": kind}) if methods <= _HARMLESS_METHODS else None


def install() -> None:
    """Models import the class by name, so replacing the name would miss some."""

    def create(kind: type, *arguments: object, **options: object) -> object:
        served = _served_class(kind)
        if served is None:
            reason = f"{kind.__name__} changes vLLM's layer in ways that megamoe would drop"
            refuse(str(options.get("prefix", kind.__name__)), f"{reason}; drop --moe-backend deep_gemm_mega_moe")
        return object.__new__(served or kind)

    DeepGemmMegaMoEExperts.__new__ = staticmethod(create)
