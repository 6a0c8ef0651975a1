"""What the package asks of a token type."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from megamoe import _native
from megamoe._runtime.checks import Tokens


class TokenType(ABC):
    """The type in which tokens travel between ranks and enter the tensor cores."""

    name: ClassVar[str]  # as csrc/formats/table.h has it
    dtype: ClassVar[torch.dtype]
    scale_formats: ClassVar[dict[str, torch.dtype]]  # the values of `x_sf_format`; none if rows have no scales

    def __init__(self) -> None:
        self.id, self.has_scales = _native.TOKEN_TYPES[self.name].id, bool(self.scale_formats)
        self.block_k = _native.LINE_BYTES // self.dtype.itemsize

    def k_blocks_in(self, k: int) -> int:
        return -(-k // self.block_k)

    def staged_position(self, row: int, k: int) -> int:
        """The byte of its line at which a staged row has value k of a K block."""
        return _native.TOKEN_TYPES[self.name].staged_position(row, k)

    def check_takes(self, x: Tokens, weights_name: str) -> None:
        """Rows that are already FP8 would lose, in silence, what BF16 tokens are for."""
        if not self.has_scales and not isinstance(x, torch.Tensor):
            raise TypeError(f"x is FP8, but {weights_name} takes {self.name.upper()} tokens; pass the BF16 rows")

    @abstractmethod
    def quantize(self, x: torch.Tensor, x_sf_format: str) -> Tokens:
        """Floating rows as a buffer of this type holds them."""
