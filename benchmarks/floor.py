"""The least time that a batch could take on this card."""

from dataclasses import dataclass
from functools import partial

import torch
from cases import Batch
from megamoe import testing


@dataclass(frozen=True)
class Floor:
    read_gb_s: float
    fp8_tflops: float
    bf16_tflops: float

    @staticmethod
    def measure(device: torch.device) -> "Floor":
        """A 4 GiB sum, and cuBLAS's dense products of random 8192 x 8192 matrices."""
        data = torch.randn(1 << 30, device=device)
        read_us = testing.time_us(data.sum, device)
        size = 8192
        a, b = (torch.randn(size, size, device=device).to(torch.float8_e4m3fn) for _ in range(2))
        one = torch.ones((), device=device)
        product_us = testing.time_us(
            lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), device
        )
        bf16_us = testing.time_us(partial(torch.mm, a.bfloat16(), b.bfloat16().T), device)
        return Floor(data.nbytes / read_us / 1e3, *(2 * size**3 / us / 1e6 for us in (product_us, bf16_us)))

    def us(self, batch: Batch) -> float:
        tflops = self.bf16_tflops if batch.experts.token_type.dtype == torch.bfloat16 else self.fp8_tflops
        return max(batch.weight_bytes / self.read_gb_s / 1e3, batch.flops / tflops / 1e6)
