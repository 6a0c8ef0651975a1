"""Packed weights: a pair (blocks, row_scales), whose shapes say what it holds, or one tensor that is read in place.

So a call can check them without reading the device, and they still say it after being sliced, moved or saved:

    blocks      uint8    [experts, N / 128, K blocks, bytes of a block]
    row_scales  float32  [experts, format version, *label, 2 if gated else 1, N / that]

The label is the layout's id less one, as that many dimensions of size 1, which take no memory. The two layouts that
format 1 began with have none, and differ in the bytes of a block. Where a layout has groups of K, the last two sizes of
`blocks` are the number of groups, and the bytes of one's codes and record.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import torch

from megamoe import _native
from megamoe._native import BLOCK_ROWS, FEATURE_STEP, GROUP_K, WEIGHT_FORMAT_VERSION
from megamoe._runtime.checks import Packed, check_dense, check_device, check_pair, is_dense, parts_of
from megamoe._runtime.memory import explain_no_memory, has_memory
from megamoe.formats.packing import Packing
from megamoe.formats.table import DEFAULT_ENCODING, ENCODING_OF_LAYOUT, ENCODINGS, tokens_for

_PACK_IT = "pass the result of megamoe.transform_weights_for_mega_moe"
_UNLABELLED_DIMENSIONS = 4
_IN_PLACE = {
    each.code_dtypes[0]: each.first_packing for each in ENCODINGS.values() if each.first_packing.facts.is_in_place
}


class WeightShape(NamedTuple):
    experts: int
    rows: int
    k: int
    gated: bool

    def packed_sizes(self, packing: Packing | str = DEFAULT_ENCODING) -> tuple[tuple[int, ...], ...]:
        """Of each tensor. The name of an encoding stands for its first layout."""
        packing = _as_packing(packing)
        facts, tokens, halves = packing.facts, tokens_for(packing), 2 if self.gated else 1
        if facts.is_in_place:
            return (self[:3],)
        along_k = tokens.k_blocks_in(self.k), facts.block_bytes
        if size := packing.group_size:
            along_k = self.k // size, facts.block_bytes * size // tokens.block_k + packing.record_bytes
        return (
            (self.experts, -(-self.rows // BLOCK_ROWS), *along_k),
            (self.experts, WEIGHT_FORMAT_VERSION, *(1,) * (facts.id - 1), halves, self.rows // halves),
        )

    def packed_bytes(self, packing: Packing | str) -> int:
        return sum(part.nbytes for part in parts_of(self.zeros(torch.device("meta"), packing)))

    def padded(self, packing: Packing | str = DEFAULT_ENCODING) -> "WeightShape":
        """What packed weights say of themselves. A layer's true K is the other projection's N."""
        tokens = tokens_for(_as_packing(packing))
        return self._replace(k=tokens.k_blocks_in(self.k) * tokens.block_k)

    def zeros(self, device: torch.device, packing: Packing | str = DEFAULT_ENCODING) -> Packed:
        """Packed weights that are all zero."""
        packing = _as_packing(packing)
        if packing.facts.is_in_place:
            return torch.zeros(self[:3], dtype=ENCODING_OF_LAYOUT[packing.layout].code_dtypes[0], device=device)
        blocks, row_scales = self.packed_sizes(packing)
        return (
            torch.zeros(blocks, dtype=torch.uint8, device=device),
            torch.zeros(row_scales, dtype=torch.float32, device=device),
        )

    def __str__(self) -> str:
        kind = "gate and up" if self.gated else "plain"
        return f"{self.experts} experts of {self.rows} x {self.k} ({kind})"


def _as_packing(packing: Packing | str) -> Packing:
    return Packing(packing) if isinstance(packing, str) else packing


class Description(NamedTuple):
    shape: WeightShape  # with its K padded
    packing: Packing

    def holds(self, shape: WeightShape) -> bool:
        return self.shape == shape.padded(self.packing)


def layer_shapes(experts: int, hidden: int, intermediate: int, gated: bool = True) -> tuple[WeightShape, WeightShape]:
    up = WeightShape(experts, (2 if gated else 1) * intermediate, hidden, gated)
    return up, WeightShape(experts, hidden, intermediate, False)


def is_read_in_place(weights: object) -> TypeGuard[torch.Tensor]:
    return isinstance(weights, torch.Tensor) and weights.dtype in _IN_PLACE


def describe_packed(name: str, weights: Packed, gated: bool = False) -> Description:
    """`gated` is for a tensor that is read in place, whose shape does not say."""
    if is_read_in_place(weights):
        return _read_shape(name, weights.shape, weights.dtype, gated)
    blocks, row_scales = check_pair(name, weights, f"{_PACK_IT}, or one tensor of {' or '.join(map(str, _IN_PLACE))}")
    return _read_shapes(name, blocks.shape, blocks.dtype, row_scales.shape, row_scales.dtype)


def encoding_of(packed: Packed) -> str:
    """The name of the encoding that packed weights are in."""
    return ENCODING_OF_LAYOUT[describe_packed("packed", packed).packing.layout].name


def check_packed(name: str, weights: Packed, device: torch.device | None, gated: bool = False) -> Description:
    """That a kernel can read them, too."""
    description, parts = describe_packed(name, weights, gated), parts_of(weights)
    for index, part in enumerate(parts):
        if part.device != (device or parts[0].device) or not has_memory(part) or not is_dense(part):
            part_name = f"{name}[{index}]" if len(parts) > 1 else name
            check_device(part_name, part, device or parts[0].device)
            if not has_memory(part):
                explain_no_memory(part_name, part)
            check_dense(part_name, part)
    return description


def select_experts(weights: Packed, experts: slice | list[int]) -> Packed:
    return weights[experts] if isinstance(weights, torch.Tensor) else (weights[0][experts], weights[1][experts])


def _read_shape(name: str, sizes: torch.Size, dtype: torch.dtype, gated: bool) -> Description:
    if len(sizes) not in (2, 3) or sizes[-1] % FEATURE_STEP or sizes[-2] % FEATURE_STEP:
        raise ValueError(f"{name} has shape {list(sizes)}; pass [experts, N, K], in multiples of {FEATURE_STEP}")
    experts, rows, k = (1, *sizes)[-3:]
    return Description(WeightShape(experts, rows, k, gated), _IN_PLACE[dtype])


@functools.lru_cache(maxsize=256)  # Every call checks its weights.
def _read_shapes(
    name: str, blocks: torch.Size, blocks_dtype: torch.dtype, scales: torch.Size, scales_dtype: torch.dtype
) -> Description:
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
    if set(label) == {1} and len(label) + 1 >= len(ENCODING_OF_LAYOUT):
        raise ValueError(
            f"{shapes}, which label it as encoding {len(label) + 1}, and this release has only {list(ENCODINGS)}; "
            "upgrade megamoe, or pack the weights again"
        )
    for packing in _candidates(blocks[3]):
        k = blocks[2] * (packing.group_size or tokens_for(packing).block_k)
        shape = WeightShape(blocks[0], halves * rows, k, gated=halves == 2)
        if (blocks, scales) == shape.packed_sizes(packing) and rows % FEATURE_STEP == 0:
            return Description(shape, packing)
    raise ValueError(f"{shapes}, which do not belong together; {_PACK_IT}")


def _candidates(last_size: int) -> Iterator[Packing]:
    for packing in map(Packing, ENCODING_OF_LAYOUT):
        if not packing.facts.has_groups:
            yield packing
        elif runs := last_size // (packing.facts.block_bytes * GROUP_K // tokens_for(packing).block_k):
            yield from (Packing(packing.layout, runs * GROUP_K, has_zero_points) for has_zero_points in (False, True))


def native_weights(
    weights: Packed, shape: WeightShape, packing: Packing, bias: tuple[int, bool] = (0, False)
) -> _native.PackedWeights:
    """`shape` may have the true K. `bias` is from `Operands.bias`."""
    if isinstance(weights, torch.Tensor):
        return _describe(weights.data_ptr(), 0, shape, packing, bias)
    return _describe(weights[0].data_ptr(), weights[1].data_ptr(), shape, packing, bias)


@functools.lru_cache(maxsize=1024)  # The result holds only these numbers, so it cannot go stale.
def _describe(
    blocks: int, row_scales: int, shape: WeightShape, packing: Packing, bias: tuple[int, bool]
) -> _native.PackedWeights:
    groups = packing.group_size and shape.k // packing.group_size, packing.record_bytes
    return _native.PackedWeights(blocks, row_scales, shape.rows, shape.k, shape.gated, packing.facts.id, *groups, *bias)
