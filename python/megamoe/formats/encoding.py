"""What the package asks of a weight encoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch

from megamoe import _native
from megamoe._runtime.checks import Pair, check_features, check_pair, check_range, check_tensor

_CHUNK_BYTES = 32 << 20  # of codes, which bounds the temporary memory

A_STORED_PAIR = "pass (codes, scales), as megamoe's quantizers return them"


class Encoding(ABC):
    """Stored weights are a pair (codes, scales) for [experts, N, K], as a checkpoint has them."""

    name: ClassVar[str]  # as users pass it, and as csrc/formats/table.h has it
    title: ClassVar[str]  # for messages
    code_dtypes: ClassVar[tuple[torch.dtype, ...]]
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]
    values_per_byte: ClassVar[int]

    def __init__(self) -> None:
        facts = _native.ENCODINGS[self.name]
        self.id, self.block_bytes, self.token_type = facts.id, facts.block_bytes, facts.token_type

    @abstractmethod
    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        """Of one matrix. Without `dtype`, a scale is one element."""

    @abstractmethod
    def plain_scales(self, weights: Pair) -> torch.Tensor:
        """In the one form that the packer reads."""

    @abstractmethod
    def check_values(self, name: str, weights: Pair) -> int:
        """Raises on a value that cannot be packed. Warns of groups that packing rounds again, and counts them."""

    @abstractmethod
    def quantize(self, weights: torch.Tensor) -> Pair:
        """Rounds floating [experts, N, K]."""

    @abstractmethod
    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        """Weights that map unit noise to outputs of a few units, so that a clamp at 10 sometimes acts."""

    def check_matrices(self, name: str, weights: Pair, sizes: tuple[int, ...]) -> None:
        """`sizes` ends with N and K."""
        (codes, scales), (*experts, rows, k) = weights, sizes
        check_tensor(f"{name} codes", codes, self.code_dtypes, (*experts, rows, k // self.values_per_byte))
        check_tensor(f"{name} scales", scales, self.scale_dtypes, (*experts, *self.scale_shape(rows, k, scales.dtype)))

    def check_stored(self, name: str, weights: Pair, gated: bool = False) -> tuple[int, int, int]:
        """Returns the number of experts, N and K."""
        codes, scales = check_pair(name, weights, A_STORED_PAIR)
        width = "K" if self.values_per_byte == 1 else f"K / {self.values_per_byte}"
        check_tensor(f"{name} codes", codes, self.code_dtypes, ("experts", "N", width))
        experts, rows, k = len(codes), codes.shape[1], self.values_per_byte * codes.shape[2]
        check_range(f"the number of experts in {name}", experts, 1, _native.MAX_EXPERTS)
        check_features(f"K of {name}", k)
        step = _native.FEATURE_STEP * (2 if gated else 1)
        check_range(f"N of {name}", rows, step, 2 * _native.MAX_FEATURES, step)
        self.check_matrices(name, weights, (experts, rows, k))
        check_tensor(f"{name} scales", scales, [scales.dtype], tuple(scales.shape), codes.device)
        return experts, rows, k

    @torch.no_grad()
    def validate(self, name: str, weights: Pair) -> int:
        """Both shapes and values, so it waits for the device."""
        self.check_stored(name, weights)
        return self.check_values(name, weights)


def with_expert_dimension(name: str, weights: Pair) -> Pair:
    """A pair of matrices is one expert."""
    codes, scales = check_pair(name, weights, A_STORED_PAIR)
    return (codes[None], scales[None]) if codes.dim() == scales.dim() == 2 else (codes, scales)


def expert_chunks(weights: Pair) -> Iterator[tuple[slice, Pair]]:
    codes, scales = weights
    step = max(1, _CHUNK_BYTES // codes[0].numel())
    for first in range(0, len(codes), step):
        chunk = slice(first, first + step)
        yield chunk, (codes[chunk], scales[chunk])
