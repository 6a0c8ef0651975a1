"""Plain BF16. The kernel reads the tensor itself."""

import math

import torch

from megamoe._runtime.checks import Stored
from megamoe.formats.encoding import Encoding, Sources, check_floating, require_everywhere
from megamoe.formats.packing import Packing


class PlainBf16(Encoding):
    name, title = "bf16", "BF16"
    code_dtypes = (torch.bfloat16,)
    scale_dtypes = ()
    values_per_byte = 1
    part_counts = (1,)
    how_to_pass = "pass one BF16 tensor"

    def check_scales(self, name: str, weights: Stored, experts: tuple[int, ...], rows: int, k: int) -> None:
        """It has none."""

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        return Sources()

    def check_values(self, name: str, weights: Stored) -> int:
        require_everywhere(name, "weight", weights[0], torch.isfinite, "pass finite weights")
        return 0

    def quantize(self, weights: torch.Tensor) -> Stored:
        check_floating(weights)
        return (weights.detach().to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format),)

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> torch.Tensor:
        weights = torch.empty((experts, rows, k), dtype=torch.bfloat16, device=generator.device)
        return weights.normal_(std=2.5 / math.sqrt(k), generator=generator)
