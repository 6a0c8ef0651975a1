"""Quantizers for weights and tokens, in plain PyTorch."""

import torch

from megamoe._runtime.checks import Pair, Stored
from megamoe.formats.block_fp8 import BlockFp8
from megamoe.formats.fp8_tokens import Fp8Tokens
from megamoe.formats.int4 import Int4
from megamoe.formats.mxfp4 import Mxfp4
from megamoe.formats.mxfp8 import Mxfp8
from megamoe.formats.nvfp4 import Nvfp4
from megamoe.formats.row_fp8 import RowFp8

_MXFP4, _BLOCK_FP8, _FP8_TOKENS = Mxfp4(), BlockFp8(), Fp8Tokens()  # torch.compile cannot trace making one.
_ROW_FP8, _MXFP8, _INT4, _NVFP4 = RowFp8(), Mxfp8(), Int4(), Nvfp4()


def quantize_mxfp4(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2] and exponents [experts, N, K / 32].

    Each group gets the least scale that clips none of its values. The result also serves as "mxfp4_bf16".
    """
    return _MXFP4.quantize(weights)


def quantize_block_fp8(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to E4M3, with an FP32 scale for each block of 128 x 128, or what is left of one.

    Each block's largest value becomes 448.
    """
    return _BLOCK_FP8.quantize(weights)


def quantize_row_fp8(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to E4M3, with FP32 scales [experts, N, 1]. Each row's largest becomes 448.

    The result also serves as "row_fp8_bf16".
    """
    return _ROW_FP8.quantize(weights)


def quantize_mxfp8(weights: torch.Tensor, rows_per_scale: int = 1) -> Pair:
    """Rounds [experts, N, K] weights to E4M3, with uint8 exponents [experts, N / rows_per_scale, K / 32].

    `rows_per_scale` is 1 or 32. Each group gets the least scale that clips none of its values. The result also serves
    as "mxfp8_bf16".
    """
    return _MXFP8.quantize(weights, rows_per_scale)


def quantize_int4(weights: torch.Tensor, group_size: int = 32, zero_points: bool = False) -> Stored:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2] and BF16 scales [experts, N, K / group_size].

    With `zero_points`, the codes span each group's own range, and a third tensor holds the code of zero.
    """
    return _INT4.quantize(weights, group_size, zero_points)


def quantize_nvfp4(weights: torch.Tensor) -> Stored:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2], E4M3 scales each 16 and factors [experts, 1].

    Each expert's largest scale is 448.
    """
    return _NVFP4.quantize(weights)


def quantize_fp8(x: torch.Tensor, x_sf_format: str = "ue8m0") -> Pair:
    """Rounds [tokens, H] rows to E4M3 and scales [tokens, ceil(H / 128)], as a buffer's `x` and `x_sf` take them.

    "ue8m0" gives a power of two each 32 values, four to an int32, and is what `moe` does itself.
    "fp32" gives any FP32 scale each 128.
    """
    return _FP8_TOKENS.quantize(x, x_sf_format)
