"""Packed weights: a pair (blocks, row_scales), whose shapes say what it holds.

So a call can check them without reading the device, and they still say it after being sliced, moved or saved:

    blocks      uint8    [experts, N / 128, K / 128, bytes of a block]
    row_scales  float32  [experts, format version, *label, 2 if gated else 1, N / that]

The label is the encoding's id less one, as that many dimensions of size 1, which take no memory. The two encodings that
format 1 began with have none, and differ in the bytes of a block. Later ones need not.
"""

import functools
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._native import BLOCK_K, BLOCK_ROWS, FEATURE_STEP, WEIGHT_FORMAT_VERSION
from megamoe._runtime.checks import Pair, check_dense, check_device, check_pair, is_dense, k_blocks_in
from megamoe._runtime.memory import explain_no_memory, has_memory
from megamoe.formats.encoding import Encoding
from megamoe.formats.table import DEFAULT_ENCODING, ENCODINGS

_PACK_IT = "pass the result of megamoe.transform_weights_for_mega_moe"
_UNLABELLED_DIMENSIONS = 4


def _label(encoding: Encoding) -> tuple[int, ...]:
    return (1,) * (encoding.id - 1)


class WeightShape(NamedTuple):
    experts: int
    rows: int
    k: int
    gated: bool

    def packed_sizes(self, encoding: str = DEFAULT_ENCODING) -> tuple[tuple[int, ...], tuple[int, ...]]:
        known, halves = ENCODINGS[encoding], 2 if self.gated else 1
        blocks = (self.experts, -(-self.rows // BLOCK_ROWS), k_blocks_in(self.k), known.block_bytes)
        return blocks, (self.experts, WEIGHT_FORMAT_VERSION, *_label(known), halves, self.rows // halves)

    def padded(self) -> "WeightShape":
        """What packed weights say of themselves. A layer's true K is the other projection's N."""
        return self._replace(k=k_blocks_in(self.k) * BLOCK_K)

    def zeros(self, device: torch.device, encoding: str = DEFAULT_ENCODING) -> Pair:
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


def describe_packed(name: str, weights: Pair) -> tuple[WeightShape, Encoding]:
    blocks, row_scales = check_pair(name, weights, _PACK_IT)
    return _read_shapes(name, blocks.shape, blocks.dtype, row_scales.shape, row_scales.dtype)


def packed_shape(name: str, weights: Pair) -> WeightShape:
    return describe_packed(name, weights)[0]


def encoding_of(packed: Pair) -> str:
    """The name of the encoding that packed weights are in."""
    return describe_packed("packed", packed)[1].name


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
def _read_shapes(
    name: str, blocks: torch.Size, blocks_dtype: torch.dtype, scales: torch.Size, scales_dtype: torch.dtype
) -> tuple[WeightShape, Encoding]:
    shapes = f"{name} has shapes {list(blocks)} and {list(scales)}"
    if len(blocks) != _UNLABELLED_DIMENSIONS or len(scales) < _UNLABELLED_DIMENSIONS:
        raise ValueError(f"{shapes}, so it is not packed; {_PACK_IT}")
    _, version, *label, halves, rows = scales
    if version != WEIGHT_FORMAT_VERSION:
        raise ValueError(
            f"{name} is in packed format {version}, and this release reads format {WEIGHT_FORMAT_VERSION}; "
            "upgrade megamoe, or pack the weights again"
        )
    if (blocks_dtype, scales_dtype) != (torch.uint8, torch.float32):
        raise TypeError(
            f"{name} has dtypes {blocks_dtype} and {scales_dtype}; keep them torch.uint8 and torch.float32, as packed"
        )
    if set(label) == {1} and len(label) + 1 >= len(ENCODINGS):
        raise ValueError(
            f"{shapes}, which label it as encoding {len(label) + 1}, and this release has only {list(ENCODINGS)}; "
            "upgrade megamoe, or pack the weights again"
        )
    shape = WeightShape(blocks[0], halves * rows, blocks[2] * BLOCK_K, gated=halves == 2)
    for encoding in ENCODINGS.values():
        if (blocks, scales) == shape.packed_sizes(encoding.name) and rows % FEATURE_STEP == 0:
            return shape, encoding
    raise ValueError(f"{shapes}, which do not belong together; {_PACK_IT}")


def native_weights(weights: Pair, shape: WeightShape, bias: tuple[int, bool] = (0, False)) -> _native.PackedWeights:
    """`shape` may have the true K. `bias` is from `Operands.bias`."""
    blocks, row_scales = weights
    return _describe(blocks.data_ptr(), row_scales.data_ptr(), blocks.shape, row_scales.shape, shape, bias)


@functools.lru_cache(maxsize=1024)  # The result holds only these numbers, so it cannot go stale.
def _describe(
    blocks: int,
    row_scales: int,
    block_sizes: torch.Size,
    scale_sizes: torch.Size,
    shape: WeightShape,
    bias: tuple[int, bool],
) -> _native.PackedWeights:
    _, encoding = _read_shapes("weights", block_sizes, torch.uint8, scale_sizes, torch.float32)
    return _native.PackedWeights(blocks, row_scales, shape.rows, shape.k, shape.gated, encoding.id, *bias)
