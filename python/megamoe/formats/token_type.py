"""What the package asks of a token type."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from megamoe import _native
from megamoe._runtime.checks import Pair


class TokenType(ABC):
    """The type in which tokens travel between ranks and enter the tensor cores."""

    name: ClassVar[str]  # as csrc/formats/table.h has it
    dtype: ClassVar[torch.dtype]
    scale_formats: ClassVar[dict[str, torch.dtype]]  # the values of `x_sf_format`

    def staged_position(self, row: int, k: int) -> int:
        """The byte of its line at which a staged row has value k of a K block."""
        return _native.TOKEN_TYPES[self.name].staged_position(row, k)

    @abstractmethod
    def scale_columns(self, hidden: int) -> int:
        """Of `x_sf`."""

    @abstractmethod
    def quantize(self, x: torch.Tensor, x_sf_format: str) -> Pair:
        """Floating rows as values and scales."""
