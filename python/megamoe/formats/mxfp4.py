"""MXFP4: E2M1 codes, two a byte, with a power-of-two scale each 32."""

import math
import warnings

import torch

from megamoe import _native
from megamoe._native import GROUP_K
from megamoe._runtime.checks import FLOATS, Pair, check_tensor, k_blocks_in
from megamoe.formats.encoding import Encoding, expert_chunks
from megamoe.formats.rounding import exponent_bytes, finite_chunks, is_ue8m0, round_to_fp4

_MAX_EXPONENT_OFFSET = _native.ENCODINGS["mxfp4"].max_exponent_offset
_FP4_RMS = 2.93  # of uniformly random codes


class Mxfp4(Encoding):
    name, title = "mxfp4", "MXFP4"
    code_dtypes = (torch.uint8, torch.int8)
    scale_dtypes = (torch.uint8, torch.float8_e8m0fnu, torch.float32, torch.int32)  # An int32 holds four exponents.
    values_per_byte = 2

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return rows, k_blocks_in(k) if dtype == torch.int32 else k // GROUP_K

    def plain_scales(self, weights: Pair) -> torch.Tensor:
        """Exponent bytes."""
        codes, scales = weights
        if scales.dtype == torch.float32:
            return exponent_bytes(scales)
        # Flat, because a dimension of size 1 may keep a stride that a change of dtype refuses.
        flat = scales.clone(memory_format=torch.contiguous_format).view(-1)
        return flat.view(torch.uint8).view(*scales.shape[:2], -1)[..., : 2 * codes.shape[2] // GROUP_K]

    def check_values(self, name: str, weights: Pair) -> int:
        rerounded = 0
        for chunk, (codes, scales) in expert_chunks(weights):
            exponents = self.plain_scales((codes, scales))
            invalid = exponents == 255
            if scales.dtype == torch.float32:
                invalid |= ~is_ue8m0(scales)
            if invalid.any():
                expert, row, group = invalid.nonzero()[0].tolist()
                value = scales[expert, row, group].item() if scales.dtype == torch.float32 else "byte 255, which is NaN"
                raise ValueError(
                    f"{name} has the scale {value} at expert {chunk.start + expert}, row {row}, group {group}; "
                    "every scale must be a power of two from 2^-127 to 2^127"
                )
            in_use = (codes.view(torch.uint8) & 0x77).unflatten(2, (-1, GROUP_K // 2)).amax(3) > 0
            largest = (exponents * in_use).amax(2, keepdim=True)
            rerounded += int((in_use & (largest - exponents > _MAX_EXPONENT_OFFSET)).sum())
        if rerounded:
            warnings.warn(
                f"{name} has {rerounded} groups of {GROUP_K} whose scale is more than 2^{_MAX_EXPONENT_OFFSET} times "
                "below the largest in their row; packing rounds them to that limit's grid",
                stacklevel=2,
            )
        return rerounded

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor) -> Pair:
        check_tensor("weights", weights, FLOATS, ("experts", "N", "K"), for_kernel=False)
        experts, rows, k = weights.shape
        if k == 0 or k % GROUP_K:
            raise ValueError(f"weights has K = {k}; pad it to a positive multiple of {GROUP_K}")
        codes = weights.new_empty((experts, rows, k // 2), dtype=torch.uint8)
        exponents = weights.new_empty((experts, rows, k // GROUP_K), dtype=torch.uint8)
        for chunk, part in finite_chunks(weights, self.title):
            codes[chunk], scales = round_to_fp4(part, GROUP_K, powers_of_two=True)
            exponents[chunk] = exponent_bytes(scales)
        return codes, exponents

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        device = generator.device
        codes = torch.randint(256, (experts, rows, k // 2), dtype=torch.uint8, device=device, generator=generator)
        top = 127 + round(math.log2(4 / (_FP4_RMS * math.sqrt(k))))
        shape = (experts, rows, k // 32)
        return codes, torch.randint(top - 2, top + 1, shape, dtype=torch.uint8, device=device, generator=generator)
