"""Rows in the layout that the GEMM reads. csrc/core/staged_layout.h defines it."""

import functools
import itertools
from dataclasses import dataclass

import torch

from megamoe import _native
from megamoe._call.gradients import refuse_gradient
from megamoe._native import LINE_BYTES, ROW_ALIGNMENT
from megamoe._runtime.checks import (
    Pair,
    Tokens,
    check_dense,
    check_features,
    check_rows,
    check_tensor,
    check_tokens,
)
from megamoe._runtime.devices import backend_for, require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands
from megamoe.formats.table import DEFAULT_TOKENS, token_type_of


def padded(num_rows: int) -> int:
    return -(-num_rows // ROW_ALIGNMENT) * ROW_ALIGNMENT


@functools.cache
def word_positions(device: torch.device, dtype: torch.dtype = DEFAULT_TOKENS.dtype) -> torch.Tensor:
    """Where each four bytes of a run of rows are staged. The first use on a device cannot be captured."""
    tokens = token_type_of(dtype)
    places = itertools.product(range(ROW_ALIGNMENT), range(0, tokens.block_k, 4 // dtype.itemsize))
    return torch.tensor([(row * LINE_BYTES + tokens.staged_position(row, k)) // 4 for row, k in places], device=device)


@dataclass(frozen=True)
class StagedTokens:
    """E4M3 rows with one power-of-two scale each, or BF16 rows."""

    codes: torch.Tensor  # uint8 [K blocks, padded rows, 128], padded with zeros, permuted and swizzled
    scales: torch.Tensor  # float32 [padded rows]; unspecified for BF16
    num_rows: int
    k: int | None = None  # if not all that `codes` holds
    dtype: torch.dtype = DEFAULT_TOKENS.dtype

    @staticmethod
    def empty(num_rows: int, k: int, device: torch.device, dtype: torch.dtype = DEFAULT_TOKENS.dtype) -> "StagedTokens":
        rows = padded(num_rows)
        codes = torch.empty((token_type_of(dtype).k_blocks_in(k), rows, LINE_BYTES), dtype=torch.uint8, device=device)
        return StagedTokens(codes, torch.empty(rows, dtype=torch.float32, device=device), num_rows, k, dtype)

    def to_rows(self) -> Pair:
        """The same values in plain order: [rows, K] of `dtype`, and float32 scales [rows, 1], which are 1 for BF16."""
        positions, k_blocks = word_positions(self.codes.device, self.dtype), len(self.codes)
        words = self.codes.view(torch.int32).view(-1, len(positions)).index_select(1, positions)
        lines = words.view(k_blocks, len(self.scales), LINE_BYTES // 4)
        values = lines.transpose(0, 1).flatten(1).view(self.dtype)
        scales = self.scales if token_type_of(self.dtype).has_scales else torch.ones_like(self.scales)
        return values[: self.num_rows, : self.k], scales[: self.num_rows, None]

    def check(self, name: str, k: int, device: torch.device) -> None:
        check_rows(name, self.num_rows)
        rows = padded(self.num_rows)
        shape = token_type_of(self.dtype).k_blocks_in(k), rows, LINE_BYTES
        check_dense(f"{name}.codes", check_tensor(f"{name}.codes", self.codes, [torch.uint8], shape, device))
        check_dense(f"{name}.scales", check_tensor(f"{name}.scales", self.scales, [torch.float32], (rows,), device))

    def native(self) -> _native.StagedRows:
        return _native.StagedRows(self.codes.data_ptr(), self.scales.data_ptr(), len(self.scales))


@awaiting_collectives
def stage_tokens(x: Tokens, *, token_dtype: torch.dtype = DEFAULT_TOKENS.dtype) -> StagedTokens:
    """Rewrites BF16 rows, or the result of `quantize_fp8`, for `grouped_gemm` with weights that take `token_dtype`."""
    values, tokens = check_tokens("x", x, "K", None), token_type_of(token_dtype)
    tokens.check_takes(x, f"token_dtype={token_dtype}")
    check_features("K of x", values.shape[1])
    check_rows("x", len(values))
    require_supported("the device of x", values.device)
    staged = StagedTokens.empty(len(values), values.shape[1], values.device, token_dtype)
    operands = Operands()
    backend_for(values.device).stage(tokens.id, operands.tokens(x), num_rows=len(values), out=staged.native())
    refuse_gradient(staged.scales, x)  # The codes are bytes, which can carry none.
    return staged
