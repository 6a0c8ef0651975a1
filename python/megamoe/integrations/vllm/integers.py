"""vLLM's INT4 methods. They keep each matrix as its checkpoint has it, so the loader's schemes can read it."""

from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config

from megamoe._native import GROUP_K
from megamoe._runtime.checks import Stored as Tensors
from megamoe.checkpoint import schemes
from megamoe.formats.packed import WeightShape
from megamoe.formats.packing import Packing
from megamoe.integrations._plugin import UnsupportedError

_ROLES = ("codes", "scales", "zero points")


class Integers(NamedTuple):
    scheme: schemes.Int4
    has_bf16_scales: bool = False  # in the checkpoint

    def packing(self, k: int) -> Packing:
        return self.scheme.packing(k, self.has_bf16_scales)

    def read(self, parameters: Tensors, shape: WeightShape) -> Tensors:
        """An expert at a time, since unpacking takes several times the memory of the codes."""
        result: Tensors = ()
        for expert, tensors in enumerate(zip(*parameters, strict=True)):
            parts = self.scheme.stored(dict(zip(_ROLES, tensors, strict=False)), shape.rows, shape.k)
            result = result or tuple(part.new_empty((shape.experts, *part.shape)) for part in parts)
            for whole, part in zip(result, parts, strict=True):
                whole[expert] = part
        return result


def _group_size(bits: int, size: int | None) -> int | None:
    size = None if size == -1 else size
    if bits != 4 or (size or 0) % GROUP_K:
        raise UnsupportedError(
            f"its integer weights have {bits} bits and the group size {size}; "
            f"serve a checkpoint with INT4, in groups of a multiple of {GROUP_K}"
        )
    return size


def of_compressed_tensors(method: Any) -> Integers:
    weights = method.weight_quant
    if weights.actorder == "group":
        raise UnsupportedError("its K is reordered, as actorder='group' says; serve a checkpoint without act-order")
    scheme = schemes.CompressedInt4(_group_size(weights.num_bits, weights.group_size), weights.symmetric)
    model = get_current_vllm_config().model_config
    saved_as = model and (model.hf_text_config.dtype or model.hf_config.dtype)
    return Integers(scheme, saved_as == torch.bfloat16)


def of_awq(method: Any) -> Integers:
    config = method.quant_config
    return Integers(schemes.Awq(_group_size(config.weight_bits, config.group_size), not config.zero_point))


def of_gptq(method: Any) -> Integers:
    """vLLM itself refuses GPTQ with zero points or act-order."""
    config = method.quant_config
    if not config.is_sym or config.desc_act:
        raise UnsupportedError(f"it has sym={config.is_sym} and desc_act={config.desc_act}; serve symmetric GPTQ")
    return Integers(schemes.Gptq(_group_size(config.weight_bits, config.group_size), True, 0))
