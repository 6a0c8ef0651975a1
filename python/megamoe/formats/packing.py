"""Which of the layouts in csrc/formats/table.h some packed weights have. An encoding may have several."""

from typing import NamedTuple

from megamoe import _native
from megamoe._native import BLOCK_ROWS


class Packing(NamedTuple):
    layout: str
    group_size: int = 0  # of K, for a layout that keeps a record for each group: see csrc/core/weight_groups.h
    has_zero_points: bool = False

    @property
    def facts(self) -> _native.EncodingFacts:
        return _native.ENCODINGS[self.layout]

    @property
    def record_bytes(self) -> int:
        """Each row's 16-bit scale, and any zero point."""
        return BLOCK_ROWS * (2 + self.has_zero_points) if self.group_size else 0

    def __str__(self) -> str:
        zero_points = " and zero points" if self.has_zero_points else ""
        return self.layout + (f" of {self.group_size}{zero_points}" if self.group_size else "")
