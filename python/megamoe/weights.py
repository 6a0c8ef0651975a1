"""From stored weights to packed ones. csrc/core/weight_layout.h defines the bytes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._checks import (
    FLOATS,
    Pair,
    check_choice,
    check_dense,
    check_device,
    check_pair,
    check_range,
    check_tensor,
    is_dense,
    k_blocks_in,
)
from megamoe._devices import backend_for, require_supported
from megamoe._memory import awaiting_collectives, explain_no_memory, has_memory
from megamoe._native import BLOCK_BYTES, BLOCK_K, BLOCK_ROWS, FEATURE_STEP, FP8_BLOCK_BYTES, WEIGHT_FORMAT_VERSION
from megamoe._operands import Operands
from megamoe._stored_weights import (
    check_matrices,
    check_stored,
    expert_chunks,
    is_block_fp8,
    plain_scales,
    validate_stored,
    with_expert_dimension,
)
from megamoe._stored_weights import validate_block_fp8 as validate_block_fp8
from megamoe._stored_weights import validate_mxfp4 as validate_mxfp4
from megamoe.quantize import QUANTIZERS

PROJECTIONS = ("gate", "up", "gate_up", "down")
BYTES_PER_BLOCK = {"mxfp4": BLOCK_BYTES, "block_fp8": FP8_BLOCK_BYTES}
ENCODINGS = tuple(BYTES_PER_BLOCK)
_PACK_IT = "pass the result of megamoe.transform_weights_for_mega_moe"


class WeightShape(NamedTuple):
    experts: int
    rows: int
    k: int
    gated: bool

    def packed_sizes(self, encoding: str = "mxfp4") -> tuple[tuple[int, ...], tuple[int, ...]]:
        """They state the format version, encoding and gating, which a call can so check without reading the device."""
        halves = 2 if self.gated else 1
        blocks = (self.experts, -(-self.rows // BLOCK_ROWS), k_blocks_in(self.k), BYTES_PER_BLOCK[encoding])
        return blocks, (self.experts, WEIGHT_FORMAT_VERSION, halves, self.rows // halves)

    def padded(self) -> "WeightShape":
        """What packed weights say of themselves. A layer's true K is the other projection's N."""
        return self._replace(k=k_blocks_in(self.k) * BLOCK_K)

    def zeros(self, device: torch.device, encoding: str = "mxfp4") -> Pair:
        """Packed weights that are all zero."""
        blocks, row_scales = self.packed_sizes(encoding)
        return (
            torch.zeros(blocks, dtype=torch.uint8, device=device),
            torch.zeros(row_scales, dtype=torch.float32, device=device),
        )

    def __str__(self) -> str:
        kind = "gate and up" if self.gated else "plain"
        return f"{self.experts} experts of {self.rows} x {self.k} ({kind})"


def layer_shapes(experts: int, hidden: int, intermediate: int) -> tuple[WeightShape, WeightShape]:
    return WeightShape(experts, 2 * intermediate, hidden, gated=True), WeightShape(experts, hidden, intermediate, False)


def encoding_of(packed: Pair) -> str:
    return _encoding_with(packed[0].shape[3])


def _encoding_with(block_bytes: int) -> str:
    return "block_fp8" if block_bytes == FP8_BLOCK_BYTES else "mxfp4"


def _stored_encoding(weights: Pair) -> str:
    return "block_fp8" if is_block_fp8(weights) else "mxfp4"


@awaiting_collectives
@torch.no_grad()
def pack_weights(weights: Pair, *, gated: bool = False) -> Pair:
    """Packs one MXFP4 or block-FP8 projection without validating it, so it can be captured in a CUDA graph.

    `gated` is for a first projection, whose rows are the gates and then the ups.
    """
    weights = with_expert_dimension("weights", weights)
    shape = WeightShape(*check_stored("weights", weights, gated), gated)
    require_supported("the device of weights", weights[0].device)
    packed = shape.zeros(weights[0].device, _stored_encoding(weights))
    _pack_rows(weights, packed, shape, first_row=0)
    return packed


def _pack_rows(weights: Pair, packed: Pair, shape: WeightShape, first_row: int) -> None:
    for chunk, part in expert_chunks(weights):
        operands, codes = Operands(), part[0].view(torch.uint8)
        scales = plain_scales(part)
        backend_for(codes.device).pack(
            codes=operands.address(codes),
            scales=operands.words(scales),
            num_experts=len(codes),
            first_row=first_row,
            num_rows=codes.shape[1],
            packed=native_weights((packed[0][chunk], packed[1][chunk]), shape),
        )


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

    `projection` is "gate" or "up" [I, H], "gate_up" [2 * I, H] or "down" [H, I]. `weights` is a pair in the packed
    encoding, or floating weights to round to one, on any device. With `validate=False`, a pair on the GPU can be
    captured.
    """
    prepare_replacement(l1_weights, l2_weights, projection, weights, validate)(local_expert)


@awaiting_collectives
@torch.no_grad()
def prepare_replacement(
    l1_weights: Pair, l2_weights: Pair, projection: str, weights: torch.Tensor | Pair, validate: bool = True
) -> Callable[[int], None]:
    """Checks and rounds the new weights, and returns what writes them over a local expert."""
    check_choice("projection", projection, PROJECTIONS)
    up, down = check_packed("l1_weights", l1_weights, None), check_packed("l2_weights", l2_weights, None)
    shapes = layer_shapes(up.experts, down.rows, up.rows // 2)
    if (up, down) != (shapes[0].padded(), shapes[1].padded()):
        raise ValueError(f"l1_weights holds {up} and l2_weights {down}; pass l1 before l2, both of one layer")
    shape, packed = (shapes[1], l2_weights) if projection == "down" else (shapes[0], l1_weights)
    device = packed[0].device
    require_supported("the device of the packed weights", device)
    rows = shape.rows // 2 if projection in ("gate", "up") else shape.rows

    encoding = encoding_of(packed)
    if isinstance(weights, torch.Tensor):
        source = QUANTIZERS[encoding](check_tensor("weights", weights, FLOATS, (rows, shape.k)).to(device)[None])
    else:
        pair = check_pair("weights", weights, "pass a floating tensor, or (codes, scales)")
        if _stored_encoding(pair) != encoding:
            raise TypeError(
                f"weights has codes of dtype {pair[0].dtype}, but the packed {projection!r} is {encoding}; "
                f"pass {encoding} or floating weights, or transform the layer again"
            )
        check_matrices("weights", pair, (rows, shape.k))
        source = pair[0].to(device)[None], pair[1].to(device)[None]
    if validate:
        validate_stored(source)

    def write(local_expert: int) -> None:
        index = check_range("local_expert", local_expert, 0, shape.experts - 1)
        own = slice(index, index + 1)
        _pack_rows(source, (packed[0][own], packed[1][own]), shape, first_row=rows if projection == "up" else 0)

    return write


@awaiting_collectives
def transform_weights_for_mega_moe(l1_weights: Pair, l2_weights: Pair, *, validate: bool = True) -> tuple[Pair, Pair]:
    """Packs a layer's MXFP4 or block-FP8 experts: l1 is [experts, 2 * I, H], gate rows first, and l2 [experts, H, I].

    A shared expert may leave out the first dimension. With `validate=False` nothing waits for the device, and the
    call can be captured in a CUDA graph.
    """
    l1_weights = with_expert_dimension("l1_weights", l1_weights)
    l2_weights = with_expert_dimension("l2_weights", l2_weights)
    up, down = check_stored("l1_weights", l1_weights, False), check_stored("l2_weights", l2_weights, False)
    if up != (down[0], 2 * down[2], down[1]):
        raise ValueError(
            f"l1_weights is {list(up)} and l2_weights is {list(down)}; "
            "pass [experts, 2 * I, H] and then [experts, H, I]"
        )
    for name, weights in (("l1_weights", l1_weights), ("l2_weights", l2_weights)):
        require_supported(f"the device of {name}", weights[0].device)
        if validate:
            validate_stored(weights, name)
    return pack_weights(l1_weights, gated=True), pack_weights(l2_weights)


def packed_shape(name: str, weights: Pair) -> WeightShape:
    blocks, row_scales = check_pair(name, weights, _PACK_IT)
    return _read_format(name, blocks.shape, blocks.dtype, row_scales.shape, row_scales.dtype)


def check_packed(name: str, weights: Pair, device: torch.device | None) -> WeightShape:
    """That a kernel can read them, too."""
    shape, blocks = packed_shape(name, weights), weights[0]
    for index, part in enumerate(weights):
        if part.device != (device or blocks.device) or not has_memory(part) or not is_dense(part):
            check_device(f"{name}[{index}]", part, device or blocks.device)
            if not has_memory(part):
                explain_no_memory(f"{name}[{index}]", part)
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
    if (blocks, scales) != shape.packed_sizes(_encoding_with(blocks[3])) or scales[3] % FEATURE_STEP:
        raise ValueError(
            f"{name} has shapes {list(blocks)} and {list(scales)}, which do not belong together; {_PACK_IT}"
        )
    return shape


def native_weights(weights: Pair, shape: WeightShape, bias: tuple[int, bool] = (0, False)) -> _native.PackedWeights:
    """`bias` is from `Operands.bias`."""
    blocks, row_scales = weights
    return _describe(blocks.data_ptr(), row_scales.data_ptr(), shape, blocks.shape[3], bias)


@functools.lru_cache(maxsize=1024)  # The result holds only these numbers, so it cannot go stale.
def _describe(
    blocks: int, row_scales: int, shape: WeightShape, block_bytes: int, bias: tuple[int, bool]
) -> _native.PackedWeights:
    is_fp8 = block_bytes == FP8_BLOCK_BYTES
    return _native.PackedWeights(blocks, row_scales, shape.rows, shape.k, shape.gated, is_fp8, *bias)
