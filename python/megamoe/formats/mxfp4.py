"""MXFP4: E2M1 codes, two a byte, with a power-of-two scale each 32. It has a layout for each token type."""

import warnings

import torch

from megamoe._native import GROUP_K
from megamoe._runtime.checks import Pair, Stored
from megamoe.formats import microscaling
from megamoe.formats.encoding import Encoding, Sources, check_floating, expert_chunks
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import FP4_RMS, exponent_bytes, finite_chunks, random_nibbles, round_to_fp4

_SEARCHED_BYTES = 1 << 19  # of codes at a time, since they are copied


class Mxfp4(Encoding):
    name, title = "mxfp4", "MXFP4"
    code_dtypes = (torch.uint8, torch.int8)
    scale_dtypes = microscaling.SCALE_DTYPES
    values_per_byte = 2
    code_alignment = 16

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return rows, microscaling.scale_columns(k, dtype)

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        return Sources(microscaling.exponents_of(weights[1], 2 * weights[0].shape[2]))

    def check_values(self, name: str, weights: Stored) -> int:
        rerounded, widest_span = 0, self.first_packing.facts.max_exponent_offset
        for chunk, (codes, scales) in expert_chunks(weights):
            exponents = microscaling.checked_exponents(name, scales, 2 * codes.shape[2], chunk.start)
            if widest_span:
                rerounded += _count_far_below(codes.view(torch.uint8), exponents, widest_span)
        if rerounded:
            warnings.warn(
                f"{name} has {rerounded} groups of {GROUP_K} whose scale is more than 2^{widest_span} times "
                "below the largest in their row; packing rounds them to that limit's grid, "
                "which encoding='mxfp4_bf16' does not",
                stacklevel=2,
            )
        return rerounded

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor) -> Pair:
        experts, rows, k = check_floating(weights, GROUP_K)
        codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
        exponents = weights.new_empty((experts, rows, k // GROUP_K), dtype=torch.uint8)
        for chunk, part in finite_chunks(weights, self.title):
            codes[chunk], scales = round_to_fp4(part, GROUP_K, powers_of_two=True)
            exponents[chunk] = exponent_bytes(scales)
        return codes, exponents

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        codes = random_nibbles(experts, rows, k, generator)
        return codes, microscaling.random_exponents(codes, k, FP4_RMS, generator)


class Mxfp4Bf16(Mxfp4):
    name = "mxfp4_bf16"


def _count_far_below(codes: torch.Tensor, exponents: torch.Tensor, widest_span: int) -> int:
    """Groups whose exponent is more than `widest_span` below their row's largest. Groups of zeros play no part."""
    count, wide_rows = 0, (exponents.amax(2) - exponents.amin(2) > widest_span).nonzero()
    for some in wide_rows.split(max(1, _SEARCHED_BYTES // codes.shape[2])):
        rows = some.unbind(1)
        in_use = codes[rows].bitwise_and_(0x77).unflatten(1, (-1, GROUP_K // 2)).amax(2) > 0
        used = exponents[rows] * in_use
        count += int((in_use & (used.amax(1, keepdim=True) - used > widest_span)).sum())
    return count
