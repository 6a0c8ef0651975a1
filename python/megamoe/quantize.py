"""Quantizers for weights and tokens, in plain PyTorch."""

from collections.abc import Iterator

import torch

from megamoe._checks import FLOATS, Pair, check_choice, check_tensor, k_blocks_in
from megamoe._native import BLOCK_K, BLOCK_ROWS, FEATURE_STEP, GROUP_K

SCALE_FORMATS = {"ue8m0": torch.int32, "fp32": torch.float32}

_FP4_MAX = 6.0
_FP8_MAX = 448.0
_CHUNK_VALUES = 1 << 25
_CPU_CHUNK_VALUES = 1 << 20  # The temporaries then stay in its cache.


def _covering_exponent(largest: torch.Tensor, format_max: float) -> torch.Tensor:
    """The UE8M0 byte of the least power of two that brings `largest` within `format_max`."""
    mantissa, exponent = torch.frexp(largest)
    max_exponent = int(format_max).bit_length()
    byte = exponent - max_exponent + (mantissa > format_max / 2**max_exponent) + 127
    return torch.where(largest == 0, 1, byte).clamp(1, 253)


def _scale_groups(values: torch.Tensor, group_size: int, format_max: float, powers_of_two: bool) -> Pair:
    """The values within `format_max`, and the FP32 scale of each group along the last dimension."""
    groups = values.float().unflatten(-1, (values.shape[-1] // group_size, group_size))
    largest = groups.abs().amax(-1)
    if powers_of_two:
        scales = (_covering_exponent(largest, format_max) << 23).view(torch.float32)
    else:
        scales = (largest / format_max).clamp(min=torch.finfo(torch.float32).tiny)
    divisors = scales + largest * 0  # NaN for a group with an infinity, which clamping would make an ordinary number.
    return (groups / divisors.unsqueeze(-1)).clamp_(-format_max, format_max).flatten(
        -2
    ).contiguous(), scales.contiguous()


def is_ue8m0(scales: torch.Tensor) -> torch.Tensor:
    """Which FP32 scales are powers of two that a byte can hold."""
    return (torch.frexp(scales).mantissa == 0.5) & (scales >= 2.0**-127)


def exponent_bytes(scales: torch.Tensor) -> torch.Tensor:
    """FP32 powers of two as UE8M0."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def _fp4_codes(values: torch.Tensor) -> torch.Tensor:
    size = values.abs()
    # FP4 has steps of 0.5 up to 2, of 1 up to 4, and of 2 above. round() breaks ties to even.
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return code.to(torch.uint8) | (values < 0).to(torch.uint8) << 3


def round_to_fp4(values: torch.Tensor, group_size: int, powers_of_two: bool) -> Pair:
    """uint8 codes, two a byte, and FP32 scales."""
    scaled, scales = _scale_groups(values, group_size, _FP4_MAX, powers_of_two)
    nibbles = _fp4_codes(scaled)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales


def round_to_fp8(values: torch.Tensor, group_size: int, powers_of_two: bool) -> Pair:
    """E4M3 values and FP32 scales."""
    scaled, scales = _scale_groups(values, group_size, _FP8_MAX, powers_of_two)
    return scaled.to(torch.float8_e4m3fn), scales


def _finite_chunks(weights: torch.Tensor, encoding: str) -> Iterator[tuple[slice, torch.Tensor]]:
    """A few experts at a time, in FP32."""
    experts, rows, k = weights.shape
    step = max(1, (_CPU_CHUNK_VALUES if weights.is_cpu else _CHUNK_VALUES) // max(1, rows * k))
    for first in range(0, experts, step):
        chunk = slice(first, first + step)
        part = weights[chunk].float()
        if not part.isfinite().all():
            expert, row = (~part.isfinite()).any(2).nonzero()[0].tolist()
            raise ValueError(f"weights[{first + expert}, {row}] holds NaN or infinity; {encoding} needs finite weights")
        yield chunk, part


@torch.no_grad()
def quantize_mxfp4(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to uint8 codes [experts, N, K / 2] and exponents [experts, N, K / 32].

    Each group gets the least scale that clips none of its values.
    """
    check_tensor("weights", weights, FLOATS, ("experts", "N", "K"), for_kernel=False)
    experts, rows, k = weights.shape
    if k == 0 or k % GROUP_K:
        raise ValueError(f"weights has K = {k}; pad it to a positive multiple of {GROUP_K}")
    codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
    exponents = weights.new_empty((experts, rows, k // GROUP_K), dtype=torch.uint8)
    for chunk, part in _finite_chunks(weights, "MXFP4"):
        codes[chunk], scales = round_to_fp4(part, GROUP_K, powers_of_two=True)
        exponents[chunk] = exponent_bytes(scales)
    return codes, exponents


@torch.no_grad()
def quantize_block_fp8(weights: torch.Tensor) -> Pair:
    """Rounds [experts, N, K] weights to E4M3, with an FP32 scale for each block of 128 x 128, or what is left of one.

    Each block's largest value becomes 448.
    """
    experts, rows, k = check_tensor("weights", weights, FLOATS, ("experts", "N", "K"), for_kernel=False).shape
    if rows == 0 or k == 0:
        raise ValueError(f"weights has shape {list(weights.shape)}; pass matrices that are not empty")
    grid = k_blocks_in(rows), k_blocks_in(k)
    codes = weights.new_empty(weights.shape, dtype=torch.float8_e4m3fn)
    scales = weights.new_empty((experts, *grid), dtype=torch.float32)
    for chunk, part in _finite_chunks(weights, "block FP8"):
        whole = torch.nn.functional.pad(part, (0, -k % BLOCK_K, 0, -rows % BLOCK_ROWS))
        blocks = whole.reshape(-1, grid[0], BLOCK_ROWS, grid[1], BLOCK_K).transpose(2, 3)
        rounded, block_scales = round_to_fp8(blocks.flatten(3), BLOCK_ROWS * BLOCK_K, powers_of_two=False)
        codes[chunk] = rounded.view(blocks.shape).transpose(2, 3).reshape(whole.shape)[:, :rows, :k]
        scales[chunk] = block_scales[..., 0]
    return codes, scales


QUANTIZERS = {"mxfp4": quantize_mxfp4, "block_fp8": quantize_block_fp8}


@torch.no_grad()
def quantize_fp8(x: torch.Tensor, x_sf_format: str = "ue8m0") -> Pair:
    """Rounds [tokens, H] rows to E4M3 and scales [tokens, ceil(H / 128)], as a buffer's `x` and `x_sf` take them.

    "ue8m0" gives a power of two each 32 values, four to an int32, and is what `moe` does itself.
    "fp32" gives any FP32 scale each 128.
    """
    check_tensor("x", x, FLOATS, ("tokens", "H"), for_kernel=False)
    check_choice("x_sf_format", x_sf_format, list(SCALE_FORMATS))
    width = x.shape[1]
    if width == 0 or width % FEATURE_STEP:
        raise ValueError(f"x has H = {width}; pad it to a positive multiple of {FEATURE_STEP}")
    padded = torch.nn.functional.pad(x, (0, FEATURE_STEP)) if width % BLOCK_K else x
    packs = x_sf_format == "ue8m0"
    values, scales = round_to_fp8(padded, GROUP_K if packs else BLOCK_K, powers_of_two=packs)
    return values[:, :width].contiguous(), exponent_bytes(scales).view(torch.int32) if packs else scales
