"""DeepGEMM's layouts of rows and scales, to and from megamoe's. All of it can be captured."""

import torch

from megamoe import _native
from megamoe._runtime.checks import Pair, check_range
from megamoe.formats.rounding import exponent_bytes
from megamoe.staged import StagedTokens

_MAX_ALIGNMENT = 1024


def check_alignment(name: str, alignment: int) -> int:
    return check_range(name, alignment, _native.ROW_ALIGNMENT, _MAX_ALIGNMENT, _native.ROW_ALIGNMENT)


def aligned(rows: torch.Tensor, alignment: int) -> torch.Tensor:
    return (rows + (alignment - 1)) // alignment * alignment


def first_rows(counts: torch.Tensor, alignment: int) -> torch.Tensor:
    sizes = aligned(counts, alignment)
    return sizes.cumsum(0, dtype=torch.int32) - sizes


def column_major(scales: torch.Tensor) -> torch.Tensor:
    """[..., rows, columns] with adjacent rows, and each column padded to 16 bytes."""
    *groups, rows, columns = scales.shape
    padded = scales.new_empty((*groups, columns, -(-rows // 4) * 4))
    return padded[..., :rows].mT.copy_(scales)


def as_fp8_pair(tokens: StagedTokens) -> Pair:
    """E4M3 rows with packed UE8M0 scales, every one of a row the same. Staging them again changes nothing."""
    values, row_scales = tokens.to_rows()
    exponents = exponent_bytes(row_scales).repeat(1, len(tokens.codes) * _native.BLOCK_K // _native.GROUP_K)
    return values, exponents.view(torch.int32)
