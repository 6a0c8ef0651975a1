"""Rounding to FP4 and FP8 under a scale for each group of values, in plain PyTorch."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from megamoe._native import BLOCK_ROWS
from megamoe._runtime.checks import Pair

FP4_MAX = 6.0
FP8_MAX = 448.0
FP4_RMS = 2.93  # of uniformly random codes
FP8_RMS = 90  # of normal weights whose largest in a block is near 448

# Rounding takes up to 32 bytes for each value of a chunk. A CPU's then stay in its cache. A GPU's are larger, since
# each costs some launches.
_CPU_CHUNK_VALUES = 1 << 17
_GPU_CHUNKS, _LEAST_GPU_CHUNK_VALUES, _MOST_GPU_CHUNK_VALUES = 32, 1 << 20, 1 << 25
_BANDS = 8


class Chunk(NamedTuple):
    """An index of [experts, N, ...]."""

    experts: slice
    rows: slice

    def of_scales(self, rows_per_scale: int) -> "Chunk":
        return Chunk(self.experts, slice(self.rows.start // rows_per_scale, self.rows.stop // rows_per_scale))


def bands_of(rows: int) -> list[slice]:
    """Parts of a matrix to work on in turn, so that no copy of the whole is held. No scale's block lies in two."""
    step = -(-rows // (_BANDS * BLOCK_ROWS)) * BLOCK_ROWS
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def covering_exponent(largest: torch.Tensor, format_max: float) -> torch.Tensor:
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
        scales = (covering_exponent(largest, format_max) << 23).view(torch.float32)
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


def fp4_codes(values: torch.Tensor) -> torch.Tensor:
    size = values.abs()
    # FP4 has steps of 0.5 up to 2, of 1 up to 4, and of 2 above. round() breaks ties to even.
    code = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return code.to(torch.uint8) | (values < 0).to(torch.uint8) << 3


def two_a_byte(nibbles: torch.Tensor) -> torch.Tensor:
    """With the even K in the low nibble."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def round_to_fp4(values: torch.Tensor, group_size: int, powers_of_two: bool) -> Pair:
    """uint8 codes, two a byte, and FP32 scales."""
    scaled, scales = _scale_groups(values, group_size, FP4_MAX, powers_of_two)
    return two_a_byte(fp4_codes(scaled)), scales


def round_to_fp8(values: torch.Tensor, group_size: int, powers_of_two: bool) -> Pair:
    """E4M3 values and FP32 scales."""
    scaled, scales = _scale_groups(values, group_size, FP8_MAX, powers_of_two)
    return scaled.to(torch.float8_e4m3fn), scales


def checked_magnitudes(weights: torch.Tensor, encoding: str) -> torch.Tensor:
    """The largest of each row, in FP32. Raises if one is not finite."""
    largest = torch.maximum(weights.amax(2).abs(), weights.amin(2).abs()).float()
    if not largest.isfinite().all():
        expert, row = (~largest.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"weights[{expert}, {row}] holds NaN or infinity; {encoding} needs finite weights")
    return largest


def fp32_chunks(weights: torch.Tensor, rows_per_scale: int = 1) -> Iterator[tuple[Chunk, torch.Tensor]]:
    """A few experts at a time, or a few rows of one. Rows that share a scale stay together."""
    experts, rows, k = weights.shape
    on_gpu = min(max(weights.numel() // _GPU_CHUNKS, _LEAST_GPU_CHUNK_VALUES), _MOST_GPU_CHUNK_VALUES)
    values = _CPU_CHUNK_VALUES if weights.is_cpu else on_gpu
    num_experts, num_rows = max(1, values // max(1, rows * k)), max(1, values // (rows_per_scale * k)) * rows_per_scale
    for expert, row in product(range(0, experts, num_experts), range(0, rows, num_rows)):
        chunk = Chunk(slice(expert, expert + num_experts), slice(row, row + num_rows))
        yield chunk, weights[chunk].float()


def finite_chunks(
    weights: torch.Tensor, encoding: str, rows_per_scale: int = 1
) -> Iterator[tuple[Chunk, torch.Tensor]]:
    checked_magnitudes(weights, encoding)
    return fp32_chunks(weights, rows_per_scale)


def random_nibbles(experts: int, rows: int, k: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(256, (experts, rows, k // 2), dtype=torch.uint8, device=generator.device, generator=generator)


def random_fp8(experts: int, rows: int, k: int, generator: torch.Generator) -> torch.Tensor:
    codes = torch.empty((experts, rows, k), dtype=torch.float8_e4m3fn, device=generator.device)
    for expert in codes:
        expert.copy_((FP8_RMS * torch.randn(rows, k, device=codes.device, generator=generator)).clamp_(-448, 448))
    return codes
