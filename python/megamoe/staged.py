"""Rows in the layout that the GEMM reads. csrc/core/staged_layout.h defines it."""

import functools
import itertools
from dataclasses import dataclass

import torch

from megamoe import _native
from megamoe._native import BLOCK_K, ROW_ALIGNMENT
from megamoe._runtime.checks import (
    Pair,
    Tokens,
    check_dense,
    check_features,
    check_rows,
    check_tensor,
    check_tokens,
    k_blocks_in,
)
from megamoe._runtime.devices import backend_for, require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands
from megamoe.formats.table import DEFAULT_TOKENS


def padded(num_rows: int) -> int:
    return -(-num_rows // ROW_ALIGNMENT) * ROW_ALIGNMENT


@functools.cache
def word_positions(device: torch.device) -> torch.Tensor:
    """Where each four codes of a run of rows are staged. The first use on a device cannot be captured."""
    places = itertools.product(range(ROW_ALIGNMENT), range(0, BLOCK_K, 4))
    return torch.tensor(
        [(row * BLOCK_K + DEFAULT_TOKENS.staged_position(row, k)) // 4 for row, k in places], device=device
    )


@dataclass(frozen=True)
class StagedTokens:
    """E4M3 rows with one power-of-two scale each."""

    codes: torch.Tensor  # uint8 [ceil(K / 128), padded rows, 128], padded with zeros, permuted and swizzled
    scales: torch.Tensor  # float32 [padded rows]
    num_rows: int
    k: int | None = None  # if not all that `codes` holds

    @staticmethod
    def empty(num_rows: int, k: int, device: torch.device) -> "StagedTokens":
        codes = torch.empty((k_blocks_in(k), padded(num_rows), BLOCK_K), dtype=torch.uint8, device=device)
        return StagedTokens(codes, torch.empty(padded(num_rows), dtype=torch.float32, device=device), num_rows, k)

    def to_rows(self) -> Pair:
        """The same values in plain order: float8_e4m3fn [rows, K] and float32 scales [rows, 1]."""
        positions, k_blocks = word_positions(self.codes.device), len(self.codes)
        words = self.codes.view(torch.int32).view(-1, len(positions)).index_select(1, positions)
        lines = words.view(k_blocks, len(self.scales), BLOCK_K // 4)
        values = lines.transpose(0, 1).flatten(1).view(torch.float8_e4m3fn)
        return values[: self.num_rows, : self.k], self.scales[: self.num_rows, None]

    def check(self, name: str, k: int, device: torch.device) -> None:
        check_rows(name, self.num_rows)
        rows = padded(self.num_rows)
        check_dense(
            f"{name}.codes",
            check_tensor(f"{name}.codes", self.codes, [torch.uint8], (k_blocks_in(k), rows, BLOCK_K), device),
        )
        check_dense(f"{name}.scales", check_tensor(f"{name}.scales", self.scales, [torch.float32], (rows,), device))

    def native(self) -> _native.StagedRows:
        return _native.StagedRows(self.codes.data_ptr(), self.scales.data_ptr(), len(self.scales))


@awaiting_collectives
def stage_tokens(x: Tokens) -> StagedTokens:
    """Rewrites BF16 rows, or the result of `quantize_fp8`, for `grouped_gemm`."""
    values = check_tokens("x", x, "K", None)
    check_features("K of x", values.shape[1])
    check_rows("x", len(values))
    require_supported("the device of x", values.device)
    staged = StagedTokens.empty(len(values), values.shape[1], values.device)
    operands = Operands()
    backend_for(values.device).stage(x=operands.tokens(x), num_rows=len(values), out=staged.native())
    return staged
