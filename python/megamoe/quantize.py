"""Quantizers for weights and tokens, in plain PyTorch."""

import torch

from megamoe._runtime.checks import Pair
from megamoe.formats.table import ENCODINGS, TOKEN_TYPES


def quantize_mxfp4(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2] and exponents [experts, N, K / 32].

    Each group gets the least scale that clips none of its values.
    """
    return ENCODINGS["mxfp4"].quantize(weights)


def quantize_block_fp8(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to E4M3, with an FP32 scale for each block of 128 x 128, or what is left of one.

    Each block's largest value becomes 448.
    """
    return ENCODINGS["block_fp8"].quantize(weights)


def quantize_fp8(x: torch.Tensor, x_sf_format: str = "ue8m0") -> Pair:
    """Rounds [tokens, H] rows to E4M3 and scales [tokens, ceil(H / 128)], as a buffer's `x` and `x_sf` take them.

    "ue8m0" gives a power of two each 32 values, four to an int32, and is what `moe` does itself.
    "fp32" gives any FP32 scale each 128.
    """
    return TOKEN_TYPES["fp8"].quantize(x, x_sf_format)
