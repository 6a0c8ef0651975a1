"""Weights as checkpoints store them, in MXFP4 or block FP8: their shapes, and the checks of their values."""

import warnings
from collections.abc import Iterator

import torch

from megamoe import _native
from megamoe._checks import Pair, check_features, check_pair, check_range, check_tensor, k_blocks_in
from megamoe._memory import awaiting_collectives
from megamoe._native import FEATURE_STEP, GROUP_K, MAX_EXPONENT_OFFSET
from megamoe.quantize import exponent_bytes, is_ue8m0

_MXFP4_CODES = (torch.uint8, torch.int8)
_MXFP4_SCALES = (torch.uint8, torch.float8_e8m0fnu, torch.float32, torch.int32)
_FP8_SCALES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)  # FP32 holds each exactly.
_CHUNK_BYTES = 32 << 20  # of codes, which bounds the temporary memory
_A_PAIR = "pass (codes, scales), as megamoe.quantize_mxfp4 and megamoe.quantize_block_fp8 return them"


def is_block_fp8(weights: Pair) -> bool:
    return weights[0].dtype == torch.float8_e4m3fn


def with_expert_dimension(name: str, weights: Pair) -> Pair:
    """A pair of matrices is one expert."""
    codes, scales = check_pair(name, weights, _A_PAIR)
    return (codes[None], scales[None]) if codes.dim() == scales.dim() == 2 else (codes, scales)


def check_matrices(name: str, weights: Pair, sizes: tuple[int, ...]) -> None:
    """`sizes` ends with N and K."""
    (codes, scales), (*experts, rows, k) = weights, sizes
    if is_block_fp8(weights):
        check_tensor(f"{name} codes", codes, [codes.dtype], sizes)
        check_tensor(f"{name} scales", scales, _FP8_SCALES, (*experts, k_blocks_in(rows), k_blocks_in(k)))
    else:
        check_tensor(f"{name} codes", codes, _MXFP4_CODES, (*experts, rows, k // 2))
        columns = k_blocks_in(k) if scales.dtype == torch.int32 else k // GROUP_K
        check_tensor(f"{name} scales", scales, _MXFP4_SCALES, (*experts, rows, columns))


def check_stored(name: str, weights: Pair, gated: bool) -> tuple[int, int, int]:
    """Returns the number of experts, N and K."""
    codes, scales = check_pair(name, weights, _A_PAIR)
    values_per_byte, width = (1, "K") if is_block_fp8(weights) else (2, "K / 2")
    check_tensor(f"{name} codes", codes, (*_MXFP4_CODES, torch.float8_e4m3fn), ("experts", "N", width))
    experts, rows, k = len(codes), codes.shape[1], values_per_byte * codes.shape[2]
    check_range(f"the number of experts in {name}", experts, 1, _native.MAX_EXPERTS)
    check_features(f"K of {name}", k)
    step = FEATURE_STEP * (2 if gated else 1)
    check_range(f"N of {name}", rows, step, 2 * _native.MAX_FEATURES, step)
    check_matrices(name, weights, (experts, rows, k))
    check_tensor(f"{name} scales", scales, [scales.dtype], tuple(scales.shape), codes.device)
    return experts, rows, k


def expert_chunks(weights: Pair) -> Iterator[tuple[slice, Pair]]:
    codes, scales = weights
    step = max(1, _CHUNK_BYTES // codes[0].numel())
    for first in range(0, len(codes), step):
        chunk = slice(first, first + step)
        yield chunk, (codes[chunk], scales[chunk])


def plain_scales(weights: Pair) -> torch.Tensor:
    """As the packer reads them: FP32 for block FP8, and exponent bytes for MXFP4."""
    codes, scales = weights
    if is_block_fp8(weights):
        return scales.float()
    if scales.dtype == torch.float32:
        return exponent_bytes(scales)
    # Flat, because a dimension of size 1 may keep a stride that a change of dtype refuses.
    flat = scales.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*scales.shape[:2], -1)[..., : 2 * codes.shape[2] // GROUP_K]


def validate_stored(weights: Pair, name: str = "weights") -> None:
    (validate_block_fp8 if is_block_fp8(weights) else validate_mxfp4)(weights, name)


@torch.no_grad()
@awaiting_collectives
def validate_mxfp4(weights: Pair, name: str = "weights") -> int:
    """Raises on a scale that MXFP4 cannot hold. Warns of groups that packing re-rounds, and counts them.

    It reads the values, so it waits for the device.
    """
    check_stored(name, weights, gated=False)
    check_tensor(f"{name} codes", weights[0], _MXFP4_CODES, ("experts", "N", "K / 2"))
    rerounded = 0
    for chunk, (codes, scales) in expert_chunks(weights):
        exponents = plain_scales((codes, scales))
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
        rerounded += int((in_use & (largest - exponents > MAX_EXPONENT_OFFSET)).sum())
    if rerounded:
        warnings.warn(
            f"{name} has {rerounded} groups of {GROUP_K} whose scale is more than 2^{MAX_EXPONENT_OFFSET} times "
            "below the largest in their row; packing rounds them to that limit's grid",
            stacklevel=2,
        )
    return rerounded


@torch.no_grad()
@awaiting_collectives
def validate_block_fp8(weights: Pair, name: str = "weights") -> None:
    """Raises on NaN, and on a scale that is negative or infinite. Quantizers give a block of zeros the scale 0.

    It reads the values, so it waits for the device.
    """
    check_stored(name, weights, gated=False)
    check_tensor(f"{name} codes", weights[0], [torch.float8_e4m3fn], ("experts", "N", "K"))
    for chunk, part in expert_chunks(weights):
        scales = plain_scales(part)
        invalid = ~((scales >= 0) & scales.isfinite())
        if invalid.any():
            expert, row, column = invalid.nonzero()[0].tolist()
            raise ValueError(
                f"{name} has the scale {scales[expert, row, column].item()} at expert {chunk.start + expert}, "
                f"block [{row}, {column}]; every scale must be finite and not negative"
            )
        has_nan = (part[0].view(torch.uint8) & 0x7F).amax(2) == 0x7F
        if has_nan.any():
            expert, row = has_nan.nonzero()[0].tolist()
            raise ValueError(f"{name} holds NaN at expert {chunk.start + expert}, row {row}; pass finite weights")
