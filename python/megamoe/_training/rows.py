"""Numbers the rows of a dispatch in an order that is the same on every run: by expert, and then by home."""

from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._native import ROW_ALIGNMENT
from megamoe.staged import StagedTokens

_AFTER_EVERY_HOME = _native.MAX_RANKS * _native.MAX_SLOTS


class OrderedRows(NamedTuple):
    staged: StagedTokens
    places: torch.Tensor  # int32: where each row lies in it

    def native(self) -> _native.OrderedRows:
        assert self.staged.k is not None
        return _native.OrderedRows(self.staged.native(), self.places.data_ptr(), self.staged.k)


class ExpertRows:
    """Which rows are whose. All of it stays on the device."""

    def __init__(self, counts: torch.Tensor, max_rows: int) -> None:
        """`counts` is int32 [experts], and negative after a failed dispatch."""
        self.counts, self.max_rows = counts, max_rows
        self.in_order = torch.arange(max_rows, dtype=torch.int32, device=counts.device)
        padded = (counts + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT
        self._first_rows = padded.cumsum(0, dtype=torch.int32) - padded
        self._owners = torch.searchsorted(self._first_rows, self.in_order, right=True) - 1
        self._exists = self.in_order < (self._first_rows + counts)[self._owners]
        self.expert_of_row = torch.where(self._exists, self._owners, -1).int()

    def order(self, staged: StagedTokens, homes: torch.Tensor) -> OrderedRows:
        keys = self._owners * (_AFTER_EVERY_HOME + 1)
        keys += torch.where(self._exists, homes.clamp(0, _AFTER_EVERY_HOME - 1), _AFTER_EVERY_HOME)
        return OrderedRows(staged, keys.argsort(stable=True).int())

    def native(self) -> _native.ExpertRows:
        return _native.ExpertRows(self._first_rows.data_ptr(), self.counts.data_ptr(), len(self.counts), self.max_rows)
