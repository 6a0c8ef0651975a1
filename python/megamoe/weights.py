"""From MXFP4 checkpoints to packed weights. csrc/core/weight_layout.h defines the bytes."""

import functools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._checks import (
    FLOATS,
    Pair,
    check_choice,
    check_dense,
    check_device,
    check_features,
    check_pair,
    check_range,
    check_tensor,
    is_dense,
    k_blocks_in,
)
from megamoe._devices import backend_for, require_supported
from megamoe._native import (
    BLOCK_BYTES,
    BLOCK_K,
    BLOCK_ROWS,
    FEATURE_STEP,
    GROUP_K,
    MAX_EXPONENT_OFFSET,
    WEIGHT_FORMAT_VERSION,
)
from megamoe._operands import Operands
from megamoe.quantize import exponent_bytes, is_ue8m0, quantize_mxfp4

_CODE_DTYPES = (torch.uint8, torch.int8)
_SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu, torch.float32, torch.int32)
_CHUNK_BYTES = 32 << 20  # of codes, which bounds the temporary memory
PROJECTIONS = ("gate", "up", "gate_up", "down")
_PACK_IT = "pass the result of megamoe.transform_weights_for_mega_moe"


class WeightShape(NamedTuple):
    experts: int
    rows: int
    k: int
    gated: bool

    def packed_sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """They state the format version and the gating, where a call can check them without reading the device."""
        halves = 2 if self.gated else 1
        blocks = (self.experts, -(-self.rows // BLOCK_ROWS), k_blocks_in(self.k), BLOCK_BYTES)
        return blocks, (self.experts, WEIGHT_FORMAT_VERSION, halves, self.rows // halves)

    def padded(self) -> "WeightShape":
        """What packed weights say of themselves. A layer's true K is the other projection's N."""
        return self._replace(k=k_blocks_in(self.k) * BLOCK_K)

    def zeros(self, device: torch.device) -> Pair:
        """Packed weights that are all zero."""
        blocks, row_scales = self.packed_sizes()
        return (
            torch.zeros(blocks, dtype=torch.uint8, device=device),
            torch.zeros(row_scales, dtype=torch.float32, device=device),
        )

    def __str__(self) -> str:
        kind = "gate and up" if self.gated else "plain"
        return f"{self.experts} experts of {self.rows} x {self.k} ({kind})"


def layer_shapes(experts: int, hidden: int, intermediate: int) -> tuple[WeightShape, WeightShape]:
    return WeightShape(experts, 2 * intermediate, hidden, gated=True), WeightShape(experts, hidden, intermediate, False)


def _scale_columns(scales: torch.Tensor, k: int) -> int:
    return k_blocks_in(k) if scales.dtype == torch.int32 else k // GROUP_K


def _check_mxfp4(name: str, weights: Pair, gated: bool) -> WeightShape:
    codes, scales = check_pair(name, weights, "pass (codes, scales), as megamoe.quantize_mxfp4 returns them")
    check_tensor(f"{name} codes", codes, _CODE_DTYPES, ("experts", "N", "K / 2"))
    shape = WeightShape(len(codes), codes.shape[1], 2 * codes.shape[2], gated)
    check_range(f"the number of experts in {name}", shape.experts, 1, _native.MAX_EXPERTS)
    check_features(f"K of {name}", shape.k)
    step = FEATURE_STEP * (2 if gated else 1)
    check_range(f"N of {name}", shape.rows, step, 2 * _native.MAX_FEATURES, step)
    sizes = (*codes.shape[:2], _scale_columns(scales, shape.k))
    check_tensor(f"{name} scales", scales, _SCALE_DTYPES, sizes, codes.device)
    return shape


def _expert_chunks(codes: torch.Tensor) -> Iterator[slice]:
    step = max(1, _CHUNK_BYTES // codes[0].numel())
    return (slice(first, first + step) for first in range(0, len(codes), step))


def _exponent_bytes(scales: torch.Tensor, k: int) -> torch.Tensor:
    if scales.dtype == torch.float32:
        return exponent_bytes(scales)
    # Flat, because a dimension of size 1 may keep a stride that a change of dtype refuses.
    flat = scales.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*scales.shape[:2], -1)[..., : k // GROUP_K]


@torch.no_grad()
def validate_mxfp4(weights: Pair, name: str = "weights") -> int:
    """Raises on a scale that MXFP4 cannot hold. Warns of groups that packing re-rounds, and counts them.

    It reads the values, so it waits for the device.
    """
    _check_mxfp4(name, weights, gated=False)
    codes, scales = weights
    rerounded = 0
    for chunk in _expert_chunks(codes):
        part = scales[chunk]
        exponents = _exponent_bytes(part, 2 * codes.shape[2])
        invalid = exponents == 255
        if part.dtype == torch.float32:
            invalid |= ~is_ue8m0(part)
        if invalid.any():
            expert, row, group = invalid.nonzero()[0].tolist()
            value = part[expert, row, group].item() if part.dtype == torch.float32 else "byte 255, which is NaN"
            raise ValueError(
                f"{name} has the scale {value} at expert {chunk.start + expert}, row {row}, group {group}; "
                "every scale must be a power of two from 2^-127 to 2^127"
            )
        in_use = (codes[chunk].view(torch.uint8) & 0x77).unflatten(2, (-1, GROUP_K // 2)).amax(3) > 0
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
def pack_weights(weights: Pair, *, gated: bool = False) -> Pair:
    """Packs one MXFP4 projection without validating its scales, so it can be captured in a CUDA graph.

    `gated` is for a first projection, whose rows are the gates and then the ups.
    """
    shape = _check_mxfp4("weights", weights, gated)
    require_supported("the device of weights", weights[0].device)
    packed = shape.zeros(weights[0].device)
    _pack_rows(weights, packed, shape, first_row=0)
    return packed


def _pack_rows(weights: Pair, packed: Pair, shape: WeightShape, first_row: int) -> None:
    codes, scales = weights
    for chunk in _expert_chunks(codes):
        operands = Operands()
        exponents = _exponent_bytes(scales[chunk], shape.k)
        backend_for(codes.device).pack(
            codes=operands.address(codes[chunk]),
            exponents=operands.words(exponents),
            num_experts=len(exponents),
            first_row=first_row,
            num_rows=codes.shape[1],
            packed=native_weights((packed[0][chunk], packed[1][chunk]), shape),
        )


@torch.no_grad()
def replace_expert(
    l1_weights: Pair,
    l2_weights: Pair,
    local_expert: int,
    projection: str,
    weights: torch.Tensor | Pair,
    *,
    validate: bool = True,
) -> None:
    """Overwrites one projection of one packed expert in place, on the current stream. Captured graphs see it.

    `projection` is "gate" or "up" [I, H], "gate_up" [2 * I, H] or "down" [H, I]. `weights` is an MXFP4 pair, or
    floating weights to round to one, on any device. With `validate=False`, a pair on the GPU can be captured.
    """
    check_choice("projection", projection, PROJECTIONS)
    up, down = check_packed("l1_weights", l1_weights, None), check_packed("l2_weights", l2_weights, None)
    shapes = layer_shapes(up.experts, down.rows, up.rows // 2)
    if (up, down) != (shapes[0].padded(), shapes[1].padded()):
        raise ValueError(f"l1_weights holds {up} and l2_weights {down}; pass l1 before l2, both of one layer")
    shape, packed = (shapes[1], l2_weights) if projection == "down" else (shapes[0], l1_weights)
    device = packed[0].device
    require_supported("the device of the packed weights", device)
    check_range("local_expert", local_expert, 0, shape.experts - 1)
    rows = shape.rows // 2 if projection in ("gate", "up") else shape.rows

    if isinstance(weights, torch.Tensor):
        source = quantize_mxfp4(check_tensor("weights", weights, FLOATS, (rows, shape.k)).to(device)[None])
    else:
        codes, scales = check_pair("weights", weights, "pass a floating tensor, or MXFP4 as (codes, scales)")
        check_tensor("weights codes", codes, _CODE_DTYPES, (rows, shape.k // 2))
        check_tensor("weights scales", scales, _SCALE_DTYPES, (rows, _scale_columns(scales, shape.k)))
        source = codes.to(device)[None], scales.to(device)[None]
    if validate:
        validate_mxfp4(source)
    own = slice(local_expert, local_expert + 1)
    _pack_rows(source, (packed[0][own], packed[1][own]), shape, first_row=rows if projection == "up" else 0)


def transform_weights_for_mega_moe(l1_weights: Pair, l2_weights: Pair, *, validate: bool = True) -> tuple[Pair, Pair]:
    """Packs a layer's MXFP4 experts: l1 is [experts, 2 * I, H], gate rows first, and l2 is [experts, H, I].

    With `validate=False` nothing waits for the device, and the call can be captured in a CUDA graph.
    """
    up, down = _check_mxfp4("l1_weights", l1_weights, False), _check_mxfp4("l2_weights", l2_weights, False)
    if (up.experts, up.rows, up.k) != (down.experts, 2 * down.k, down.rows):
        raise ValueError(
            f"l1_weights is {list(up[:3])} and l2_weights is {list(down[:3])}; "
            "pass [experts, 2 * I, H] and then [experts, H, I]"
        )
    for name, weights in (("l1_weights", l1_weights), ("l2_weights", l2_weights)):
        require_supported(f"the device of {name}", weights[0].device)
        if validate:
            validate_mxfp4(weights, name)
    return pack_weights(l1_weights, gated=True), pack_weights(l2_weights)


def packed_shape(name: str, weights: Pair) -> WeightShape:
    blocks, row_scales = check_pair(name, weights, _PACK_IT)
    return _read_format(name, blocks.shape, blocks.dtype, row_scales.shape, row_scales.dtype)


def check_packed(name: str, weights: Pair, device: torch.device | None) -> WeightShape:
    """That a kernel can read them, too."""
    shape, blocks = packed_shape(name, weights), weights[0]
    for index, part in enumerate(weights):
        if part.device != (device or blocks.device) or not is_dense(part):
            check_device(f"{name}[{index}]", part, device or blocks.device)
            check_dense(f"{name}[{index}]", part)
    return shape


@functools.lru_cache(maxsize=256)  # Every call checks its weights.
def _read_format(
    name: str, blocks: torch.Size, blocks_dtype: torch.dtype, scales: torch.Size, scales_dtype: torch.dtype
) -> WeightShape:
    if len(blocks) != 4 or len(scales) != 4:
        raise ValueError(f"{name} has shapes {list(blocks)} and {list(scales)}, so it is not packed; {_PACK_IT}")
    if scales[1] != WEIGHT_FORMAT_VERSION:
        raise ValueError(
            f"{name} is in packed format {scales[1]}, and this release reads format {WEIGHT_FORMAT_VERSION}; "
            "upgrade megamoe, or pack the weights again"
        )
    if (blocks_dtype, scales_dtype) != (torch.uint8, torch.float32):
        raise TypeError(
            f"{name} has dtypes {blocks_dtype} and {scales_dtype}; keep them torch.uint8 and torch.float32, as packed"
        )
    shape = WeightShape(blocks[0], scales[2] * scales[3], blocks[2] * BLOCK_K, gated=scales[2] == 2)
    if (blocks, scales) != shape.packed_sizes() or scales[3] % FEATURE_STEP:
        raise ValueError(
            f"{name} has shapes {list(blocks)} and {list(scales)}, which do not belong together; {_PACK_IT}"
        )
    return shape


def native_weights(weights: Pair, shape: WeightShape, bias: tuple[int, bool] = (0, False)) -> _native.PackedWeights:
    """`bias` is from `Operands.bias`."""
    return _describe(weights[0].data_ptr(), weights[1].data_ptr(), shape, bias)


@functools.lru_cache(maxsize=1024)  # The result holds only these numbers, so it cannot go stale.
def _describe(blocks: int, row_scales: int, shape: WeightShape, bias: tuple[int, bool]) -> _native.PackedWeights:
    return _native.PackedWeights(blocks, row_scales, shape.rows, shape.k, shape.gated, *bias)
