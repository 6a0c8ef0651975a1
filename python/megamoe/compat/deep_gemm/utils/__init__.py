"""DeepGEMM's quantizers, with megamoe's rounding."""

from collections.abc import Callable

import torch

from megamoe._native import MAX_FEATURES
from megamoe._runtime.checks import FLOATS, Pair, check_range, check_tensor
from megamoe.compat.deep_gemm.utils import dist
from megamoe.formats.rounding import exponent_bytes, round_to_fp4, round_to_fp8

__all__ = ["align", "ceil_div", "dist", "per_token_cast_to_fp4", "per_token_cast_to_fp8"]


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def per_token_cast_to_fp8(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Pair:
    """[rows, K] as E4M3, with a scale each `gran_k`: FP32, a power of two with `use_ue8m0`, or four to an int32."""
    return _cast(round_to_fp8, x, use_ue8m0, gran_k, use_packed_ue8m0)


def per_token_cast_to_fp4(x: torch.Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Pair:
    """The same to int8 [rows, K / 2]. The GEMMs take `use_ue8m0=True, gran_k=32`."""
    codes, scales = _cast(round_to_fp4, x, use_ue8m0, gran_k, use_packed_ue8m0)
    return codes.view(torch.int8), scales


@torch.no_grad()
def _cast(
    round_groups: Callable[[torch.Tensor, int, bool], Pair], x: torch.Tensor, use_ue8m0: bool, gran_k: int, packed: bool
) -> Pair:
    check_tensor("x", x, FLOATS, ("rows", "K"), for_kernel=False)
    check_range("gran_k", gran_k, 2, MAX_FEATURES, 2)
    if packed and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is True but use_ue8m0 is False; only powers of two can be packed")
    step = gran_k * (4 if packed else 1)
    if x.shape[1] == 0 or x.shape[1] % step:
        raise ValueError(f"x has K = {x.shape[1]}; pad it to a positive multiple of {step}")
    values, scales = round_groups(x, gran_k, use_ue8m0)
    return values, exponent_bytes(scales).view(torch.int32) if packed else scales
