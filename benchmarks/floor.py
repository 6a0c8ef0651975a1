"""The least time that a batch could take on this card, and the rates that it sustains."""

import math
import time
from dataclasses import dataclass
from functools import partial

import torch
from cases import Batch, Call
from megamoe import testing
from megamoe._runtime.devices import synchronize

_COOLING_S = 2.0


def dense_product(device: torch.device, dtype: torch.dtype, promotes: bool = True) -> tuple[Call, int]:
    """cuBLAS on random 8192 x 8192 matrices, and its FLOPs. In FP8 it `promotes` its sums to FP32, as megamoe does."""
    size = 8192 if device.type == "cuda" else 128
    a, b = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    one = torch.ones((), device=device)
    in_fp8 = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=not promotes)
    return partial(torch.mm, a, b.T) if dtype == torch.bfloat16 else in_fp8, 2 * size**3


def sustained_tflops(call: Call, flops: int, device: torch.device, seconds: float) -> float:
    """Of calls made back to back for about that long, which holds a GPU at its power limit."""
    count = math.ceil(1e6 * seconds / testing.time_us(call, device, repeats=3))
    time.sleep(min(seconds, _COOLING_S))
    began = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return count * flops / (time.perf_counter() - began) / 1e12


@dataclass(frozen=True)
class Floor:
    read_gb_s: float
    fp8_tflops: float
    bf16_tflops: float

    @staticmethod
    def measure(device: torch.device) -> "Floor":
        """A 4 GiB sum, and cuBLAS's quickest dense products."""
        data = torch.randn(1 << 30, device=device)
        read_us = testing.time_us(data.sum, device)
        products = (dense_product(device, dtype, promotes=False) for dtype in (torch.float8_e4m3fn, torch.bfloat16))
        return Floor(
            data.nbytes / read_us / 1e3, *(flops / testing.time_us(call, device) / 1e6 for call, flops in products)
        )

    def us(self, batch: Batch) -> float:
        tflops = self.bf16_tflops if batch.experts.token_type.dtype == torch.bfloat16 else self.fp8_tflops
        return max(batch.weight_bytes / self.read_gb_s / 1e3, batch.flops / tflops / 1e6)
