"""Writes stored rows into packed weights."""

from collections.abc import Iterator

import torch

from megamoe._native import BLOCK_ROWS, GROUP_K
from megamoe._runtime.checks import Packed, Stored, is_dense
from megamoe._runtime.devices import backend_for
from megamoe._runtime.operands import Operands
from megamoe.formats.encoding import expert_chunks
from megamoe.formats.packed import WeightShape, native_weights, select_experts
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import bands_of
from megamoe.formats.table import ENCODING_OF_LAYOUT


def pack_rows(weights: Stored, packed: Packed, shape: WeightShape, packing: Packing, first_row: int) -> None:
    """The caller has checked that they fit. The other rows are left as they are."""
    if isinstance(packed, torch.Tensor):
        with torch.inference_mode():  # It may have been made in that mode.
            packed.narrow(-2, first_row, weights[0].shape[1]).copy_(weights[0])
        return
    encoding = ENCODING_OF_LAYOUT[packing.layout]
    for chunk, part in expert_chunks(weights):
        operands, codes, sources = Operands(), part[0].view(torch.uint8), encoding.sources(part, packing)
        backend_for(codes.device).pack(
            codes=operands.address(codes, alignment=encoding.code_alignment),
            **{name: 0 if each is None else operands.words(each) for name, each in sources._asdict().items()},
            num_experts=len(codes),
            first_row=first_row,
            num_rows=codes.shape[1],
            packed=native_weights(select_experts(packed, chunk), shape, packing),
        )


def split_if_copied(weights: Stored) -> Iterator[tuple[int, Stored]]:
    """Bands of rows, each with the number of its first. The packer copies codes that are strided or not aligned."""
    rows = weights[0].shape[1]
    for band in [slice(0, rows)] if is_dense(weights[0]) else bands_of(rows):
        yield band.start, tuple(_cut(part, band, rows) for part in weights)


def _cut(part: torch.Tensor, band: slice, rows: int) -> torch.Tensor:
    for step in (1, GROUP_K, BLOCK_ROWS):  # the rows that may share a scale
        if part.shape[1] == -(-rows // step):
            return part[:, band.start // step : -(-band.stop // step)]
    return part
