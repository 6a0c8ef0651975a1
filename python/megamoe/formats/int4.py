"""INT4: codes, two a byte, with a scale and perhaps a zero point for each group of K."""

import math
import warnings

import torch

from megamoe._native import GROUP_K, MAX_FEATURES
from megamoe._runtime.checks import Pair, Stored, check_range, check_tensor
from megamoe.formats.encoding import Encoding, Sources, check_floating, expert_chunks, require_everywhere
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import covering_exponent, finite_chunks, random_nibbles, two_a_byte

_GROUPS = "int4_groups"
_MOST_CODE, _DEFAULT_ZERO_POINT = 15, 8
_MOST_FP16_SCALE = 0.75 * 2**15
_MOST_SCALE = 2.0**120  # so that a weight is finite
_EXACT_BINADES = 119  # below a row's largest scale: see csrc/formats/int4.h
_LEVEL_RMS = 4.64  # of uniformly random codes


class Int4(Encoding):
    name, title = "int4", "INT4"
    code_dtypes = (torch.uint8, torch.int8)
    scale_dtypes = (torch.bfloat16, torch.float16, torch.float32)
    values_per_byte = 2
    part_counts = (2, 3)
    how_to_pass = "pass (codes, scales) or (codes, scales, zero_points), as megamoe.quantize_int4 returns them"
    other_layouts = (_GROUPS,)

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return rows, k // GROUP_K

    def check_scales(self, name: str, weights: Stored, experts: tuple[int, ...], rows: int, k: int) -> None:
        scales = check_tensor(f"{name} scales", weights[1], self.scale_dtypes, (*experts, rows, "K / group size"))
        if (count := scales.shape[-1]) == 0 or k % (count * GROUP_K):
            raise ValueError(
                f"{name} has {count} scales a row for K = {k}; use a group size that is a multiple of {GROUP_K} "
                "and divides K"
            )
        for zero_points in weights[2:]:
            check_tensor(f"{name} zero_points", zero_points, [torch.uint8], tuple(scales.shape))

    def packing_of(self, weights: Stored) -> Packing:
        is_plain = _group_size(weights) == GROUP_K and weights[1].dtype == torch.bfloat16 and len(weights) == 2
        return self.first_packing if is_plain else Packing(_GROUPS, _group_size(weights), len(weights) == 3)

    def can_pack_as(self, weights: Stored, packing: Packing) -> bool:
        return (
            _group_size(weights) % (packing.group_size or GROUP_K) == 0
            and (packing.has_zero_points or len(weights) == 2)
            and (packing.layout == _GROUPS or weights[1].dtype == torch.bfloat16)
        )

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        repeats = _group_size(weights) // (packing.group_size or GROUP_K)
        scales, *zero_points = (part.repeat_interleave(repeats, 2) if repeats > 1 else part for part in weights[1:])
        if packing.layout != _GROUPS:
            return Sources(scales)
        scales, factors = _as_fp16(scales)
        return Sources(scales, next(iter(zero_points), None), factors)

    def check_values(self, name: str, weights: Stored) -> int:
        rule = "every scale must be finite, and at most 2^120"
        require_everywhere(name, "scale", weights[1], lambda part: part.float().abs() <= _MOST_SCALE, rule)
        for zero_points in weights[2:]:
            rule = f"pass one for each scale, from 0 to {_MOST_CODE}"
            require_everywhere(name, "zero point", zero_points, lambda part: part <= _MOST_CODE, rule)
        has_groups, rerounded = self.packing_of(weights).layout == _GROUPS, 0
        for _, (scales,) in expert_chunks(weights[1:2]):
            rerounded += int((_lost_in_fp16(scales) if has_groups else _too_far_below(scales)).count_nonzero())
        if rerounded:
            kept = "FP16's 11 bits of each, and fewer of one" if has_groups else "fewer bits of one"
            warnings.warn(
                f"{name} has {rerounded} scales that packing rounds: it keeps {kept} that is more than "
                f"2^{27 if has_groups else _EXACT_BINADES} times below the largest in its row",
                stacklevel=2,
            )
        return rerounded

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor, group_size: int = GROUP_K, zero_points: bool = False) -> Stored:
        group_size = check_range("group_size", group_size, GROUP_K, MAX_FEATURES, GROUP_K)
        experts, rows, k = check_floating(weights, group_size)
        codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
        scales = weights.new_empty((experts, rows, k // group_size), dtype=torch.bfloat16)
        zeros = torch.full_like(scales, _DEFAULT_ZERO_POINT, dtype=torch.uint8)
        for chunk, part in finite_chunks(weights, self.title):
            groups = part.unflatten(2, (-1, group_size))
            least, most = groups.amin(3).clamp(max=0), groups.amax(3).clamp(min=0)
            if zero_points:
                scales[chunk] = most / _MOST_CODE - least / _MOST_CODE
                zeros[chunk] = _levels(-least, scales[chunk]).clamp(0, _MOST_CODE)
            else:
                scales[chunk] = torch.maximum(most, -least) / (_MOST_CODE / 2)
            levels = _levels(groups, scales[chunk][..., None]) + zeros[chunk][..., None]
            codes[chunk] = two_a_byte(levels.clamp(0, _MOST_CODE).to(torch.uint8).flatten(2))
        return (codes, scales, zeros) if zero_points else (codes, scales)

    def quantize_for(self, weights: torch.Tensor, packing: Packing) -> Stored:
        return self.quantize(weights, packing.group_size or GROUP_K, packing.has_zero_points)

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        codes = random_nibbles(experts, rows, k, generator)
        spread = 4 ** -torch.rand(experts, rows, k // GROUP_K, device=codes.device, generator=generator)
        return codes, (spread * (4 / (_LEVEL_RMS * math.sqrt(k)))).bfloat16()


def _group_size(weights: Stored) -> int:
    return 2 * weights[0].shape[-1] // weights[1].shape[-1]


def _levels(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales > 0, values / scales.float(), 0).round()


def _as_fp16(scales: torch.Tensor) -> Pair:
    """FP16 scales, and for each row a power of two that multiplies them."""
    if scales.dtype == torch.float16:
        return scales, scales.new_ones((*scales.shape[:2], 1), dtype=torch.float32)
    largest = scales.float().abs().amax(2, keepdim=True)
    factors = (covering_exponent(largest, _MOST_FP16_SCALE) << 23).view(torch.float32)
    return (scales.float() / factors).half(), factors


def _lost_in_fp16(scales: torch.Tensor) -> torch.Tensor:
    held, factors = _as_fp16(scales)
    return held.float() * factors != scales.float()


def _too_far_below(scales: torch.Tensor) -> torch.Tensor:
    sizes = scales.float().abs()
    return (sizes > 0) & (sizes * 2.0**_EXACT_BINADES < sizes.amax(2, keepdim=True))
