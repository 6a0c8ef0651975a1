"""The least time that a batch could take on this card."""

from dataclasses import dataclass

import torch
from cases import Batch
from megamoe import testing


@dataclass(frozen=True)
class Floor:
    read_gb_s: float
    fp8_tflops: float

    @staticmethod
    def measure(device: torch.device) -> "Floor":
        """A 4 GiB sum, and cuBLAS's dense FP8 product of random 8192 x 8192 matrices."""
        data = torch.randn(1 << 30, device=device)
        read_us = testing.time_us(data.sum, device)
        size = 8192
        a, b = (torch.randn(size, size, device=device).to(torch.float8_e4m3fn) for _ in range(2))
        one = torch.ones((), device=device)
        product_us = testing.time_us(
            lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), device
        )
        return Floor(data.nbytes / read_us / 1e3, 2 * size**3 / product_us / 1e6)

    def us(self, batch: Batch) -> float:
        return max(batch.weight_bytes / self.read_gb_s / 1e3, batch.flops / self.fp8_tflops / 1e6)
