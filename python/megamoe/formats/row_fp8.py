"""FP8 by row: E4M3 codes with a scale for each row. It has a layout for each token type."""

import math

import torch

from megamoe._runtime.checks import Pair, Stored
from megamoe.formats.encoding import Encoding, Sources, check_floating, refuse_nan_codes, require_everywhere
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import FP8_RMS, finite_chunks, random_fp8, round_to_fp8


class RowFp8(Encoding):
    name, title = "row_fp8", "FP8 by row"
    code_dtypes = (torch.float8_e4m3fn,)
    scale_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    values_per_byte = 1

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        return Sources(factors=weights[1].float())

    def check_values(self, name: str, weights: Stored) -> int:
        rule = "every scale must be finite and not negative"
        require_everywhere(name, "scale", weights[1], lambda scales: scales.isfinite() & (scales >= 0), rule)
        refuse_nan_codes(name, weights[0])
        return 0

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor) -> Pair:
        experts, rows, k = check_floating(weights)
        codes = weights.new_empty(weights.shape, dtype=torch.float8_e4m3fn)
        scales = weights.new_empty((experts, rows, 1), dtype=torch.float32)
        for chunk, part in finite_chunks(weights, self.title):
            codes[chunk], scales[chunk] = round_to_fp8(part, k, powers_of_two=False)
        return codes, scales

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        codes = random_fp8(experts, rows, k, generator)
        spread = 4 ** -torch.rand(experts, rows, 1, device=codes.device, generator=generator)
        return codes, spread * (4 / (FP8_RMS * math.sqrt(k)))


class RowFp8Bf16(RowFp8):
    name = "row_fp8_bf16"
