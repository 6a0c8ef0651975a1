"""The power-of-two scales that the MX encodings have for each 32 of K."""

import math

import torch

from megamoe._native import GROUP_K
from megamoe._runtime.checks import k_blocks_in
from megamoe.formats.rounding import exponent_bytes, is_ue8m0

SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu, torch.float32, torch.int32)  # An int32 holds four exponents.


def scale_columns(k: int, dtype: torch.dtype | None) -> int:
    return k_blocks_in(k) if dtype == torch.int32 else k // GROUP_K


def exponents_of(scales: torch.Tensor, k: int) -> torch.Tensor:
    """A byte for each."""
    if scales.dtype == torch.float32:
        return exponent_bytes(scales)
    # Flat, because a dimension of size 1 may keep a stride that a change of dtype refuses.
    flat = scales.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*scales.shape[:2], -1)[..., : k // GROUP_K]


def checked_exponents(name: str, scales: torch.Tensor, k: int, first_expert: int) -> torch.Tensor:
    exponents = exponents_of(scales, k)
    invalid = exponents == 255
    if scales.dtype == torch.float32:
        invalid |= ~is_ue8m0(scales)
    if invalid.any():
        expert, row, group = invalid.nonzero()[0].tolist()
        value = scales[expert, row, group].item() if scales.dtype == torch.float32 else "byte 255, which is NaN"
        raise ValueError(
            f"{name} has the scale {value} at expert {first_expert + expert}, row {row}, group {group}; "
            "every scale must be a power of two from 2^-127 to 2^127"
        )
    return exponents


def random_exponents(codes: torch.Tensor, k: int, code_rms: float, generator: torch.Generator) -> torch.Tensor:
    top, shape = 127 + round(math.log2(4 / (code_rms * math.sqrt(k)))), (*codes.shape[:2], k // GROUP_K)
    return torch.randint(top - 2, top + 1, shape, dtype=torch.uint8, device=codes.device, generator=generator)
