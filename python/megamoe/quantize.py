"""Quantizers for weights and tokens, in plain PyTorch."""

import torch

from megamoe._checks import FLOATS, Pair, check_choice, check_tensor
from megamoe._native import BLOCK_K, GROUP_K

SCALE_FORMATS = {"ue8m0": torch.int32, "fp32": torch.float32}

_FP4_MAX = 6.0
_FP8_MAX = 448.0
_CHUNK_VALUES = 1 << 25


def _covering_exponent(largest: torch.Tensor, format_max: float) -> torch.Tensor:
    """The UE8M0 byte of the least power of two that brings `largest` within `format_max`."""
    mantissa, exponent = torch.frexp(largest)
    max_exponent = int(format_max).bit_length()
    byte = exponent - max_exponent + (mantissa > format_max / 2**max_exponent) + 127
    return torch.where(largest == 0, 1, byte).clamp(1, 253)


def _inverse_scale(byte: torch.Tensor) -> torch.Tensor:
    return ((254 - byte) << 23).view(torch.float32)


def _fp4_codes(values: torch.Tensor) -> torch.Tensor:
    size = values.abs()
    # FP4 has steps of 0.5 up to 2, of 1 up to 4, and of 2 above. round() breaks ties to even.
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return code.to(torch.uint8) | (values < 0).to(torch.uint8) << 3


@torch.no_grad()
def quantize_mxfp4(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2] and exponents [experts, N, K / 32].

    Each group gets the least scale that clips none of its values.
    """
    check_tensor("weights", weights, FLOATS, ("experts", "N", "K"))
    experts, rows, k = weights.shape
    if k == 0 or k % GROUP_K:
        raise ValueError(f"weights has K = {k}; pad it to a positive multiple of {GROUP_K}")
    codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
    exponents = weights.new_empty((experts, rows, k // GROUP_K), dtype=torch.uint8)
    step = max(1, _CHUNK_VALUES // max(1, rows * k))
    for first in range(0, experts, step):
        groups = weights[first : first + step].float().unflatten(2, (-1, GROUP_K))
        largest = groups.abs().amax(3)
        if not largest.isfinite().all():
            expert, row, _ = (~largest.isfinite()).nonzero()[0].tolist()
            raise ValueError(f"weights[{first + expert}, {row}] holds NaN or infinity; MXFP4 needs finite weights")
        byte = _covering_exponent(largest, _FP4_MAX)
        nibbles = _fp4_codes(groups * _inverse_scale(byte).unsqueeze(3)).flatten(2)
        codes[first : first + step] = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
        exponents[first : first + step] = byte
    return codes, exponents


@torch.no_grad()
def quantize_fp8(x: torch.Tensor, x_sf_format: str = "ue8m0") -> Pair:
    """Rounds [tokens, H] rows to E4M3 and scales [tokens, H / 128], as a buffer's `x` and `x_sf` take them.

    "ue8m0" gives a power of two each 32 values, four to an int32, and is what `moe` does itself.
    "fp32" gives any FP32 scale each 128.
    """
    check_tensor("x", x, FLOATS, ("tokens", "H"))
    check_choice("x_sf_format", x_sf_format, list(SCALE_FORMATS))
    tokens, width = x.shape
    if width == 0 or width % BLOCK_K:
        raise ValueError(f"x has H = {width}; pad it to a positive multiple of {BLOCK_K}")
    group_size = BLOCK_K if x_sf_format == "fp32" else GROUP_K
    groups = x.float().contiguous().view(tokens, width // group_size, group_size)
    largest = groups.abs().amax(2)
    if x_sf_format == "fp32":
        scales = (largest / _FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
        scaled = groups / scales.unsqueeze(2)
    else:
        byte = _covering_exponent(largest, _FP8_MAX)
        scales = byte.to(torch.uint8).view(torch.int32)
        scaled = groups * _inverse_scale(byte).unsqueeze(2)
    return scaled.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(tokens, width), scales
