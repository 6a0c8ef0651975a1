"""NVFP4: E2M1 codes, two a byte, with an E4M3 scale each 16, and an FP32 factor for each expert or each row."""

import math
from collections.abc import Iterator

import torch

from megamoe._runtime.checks import Stored, check_choice, check_tensor
from megamoe.formats.encoding import Encoding, Sources, check_floating, require_everywhere, rows_with_nan
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import (
    FP4_MAX,
    FP4_RMS,
    FP8_MAX,
    bands_of,
    checked_magnitudes,
    fp4_codes,
    fp32_chunks,
    random_nibbles,
    two_a_byte,
)

_GROUP_K = 16
_MOST_FACTOR = 2.0**119  # Packing multiplies it by 256.


class Nvfp4(Encoding):
    name, title = "nvfp4", "NVFP4"
    code_dtypes = (torch.uint8, torch.int8)
    scale_dtypes = (torch.float8_e4m3fn,)
    values_per_byte = 2
    part_counts = (3,)
    how_to_pass = "pass (codes, scales, factors), as megamoe.quantize_nvfp4 returns them"

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return rows, k // _GROUP_K

    def check_scales(self, name: str, weights: Stored, experts: tuple[int, ...], rows: int, k: int) -> None:
        super().check_scales(name, weights, experts, rows, k)
        factors = check_tensor(f"{name} factors", weights[2], [torch.float32], (*experts, f"1 or {rows}"))
        check_choice(f"the last size of {name} factors", factors.shape[-1], (1, rows))

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        codes, scales, factors = weights
        return Sources(scales.view(torch.uint8), factors=factors.expand(codes.shape[:2]))

    def check_values(self, name: str, weights: Stored) -> int:
        _, scales, factors = weights
        if rows_with_nan(scales).any():
            require_everywhere(name, "scale", scales, lambda part: ~part.isnan(), "every scale must be finite")
        rule = "every factor must be finite, and at most 2^119"
        require_everywhere(name, "factor", factors, lambda part: part.abs() <= _MOST_FACTOR, rule)
        return 0

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor) -> Stored:
        return _round(weights, self._factors(weights))

    def quantize_in_bands(self, weights: torch.Tensor, packing: Packing) -> Iterator[tuple[int, Stored]]:
        factors = self._factors(weights)
        for band in bands_of(weights.shape[1]):
            yield band.start, _round(weights[:, band], factors)

    def _factors(self, weights: torch.Tensor) -> torch.Tensor:
        experts, rows, _ = check_floating(weights, _GROUP_K)
        if rows == 0:
            return weights.new_ones((experts, 1), dtype=torch.float32)
        largest = checked_magnitudes(weights, self.title).amax(1, keepdim=True)
        return (largest / FP4_MAX / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Stored:
        codes, device = random_nibbles(experts, rows, k, generator), generator.device
        shape = experts, rows, k // _GROUP_K
        scales = torch.randint(0x6E, 0x7F, shape, dtype=torch.uint8, device=device, generator=generator)  # 112 to 448
        spread = 1 + torch.rand(experts, 1, device=device, generator=generator) / 2
        return codes, scales.view(torch.float8_e4m3fn), spread * (3 / (FP8_MAX * FP4_RMS * math.sqrt(k)))


def _round(weights: torch.Tensor, factors: torch.Tensor) -> Stored:
    experts, rows, k = weights.shape
    codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
    scales = weights.new_empty((experts, rows, k // _GROUP_K), dtype=torch.float8_e4m3fn)
    for chunk, part in fp32_chunks(weights):
        groups, factor = part.unflatten(2, (-1, _GROUP_K)), factors[chunk.experts, :, None]
        scales[chunk] = (groups.abs().amax(3) / FP4_MAX / factor).clamp(max=FP8_MAX)
        steps = (scales[chunk].float() * factor)[..., None]
        levels = torch.where(steps > 0, groups / steps, 0).clamp(-FP4_MAX, FP4_MAX)
        codes[chunk] = two_a_byte(fp4_codes(levels.flatten(2)))
    return codes, scales, factors
