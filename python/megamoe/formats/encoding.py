"""What the package asks of a weight encoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import FLOATS, Stored, Weights, check_features, check_range, check_tensor
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import bands_of

_CHUNK_BYTES = 32 << 20  # of codes, which bounds the temporary memory

A_STORED_PAIR = "pass (codes, scales), as megamoe's quantizers return them"


class Sources(NamedTuple):
    """What the packer reads beside the codes. The layout's file in csrc/formats/ says in which form."""

    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # FP32 [experts, N]


class Encoding(ABC):
    """Stored weights are the tensors that a checkpoint has for [experts, N, K], with the codes first."""

    name: ClassVar[str]  # as users pass it, and as csrc/formats/table.h calls its first layout
    title: ClassVar[str]  # for messages
    code_dtypes: ClassVar[tuple[torch.dtype, ...]]
    scale_dtypes: ClassVar[tuple[torch.dtype, ...]]
    values_per_byte: ClassVar[int]  # in an element of the codes
    code_alignment: ClassVar[int] = 4  # that its packer needs. Codes that a file has left with less are copied first.
    part_counts: ClassVar[tuple[int, ...]] = (2,)
    how_to_pass: ClassVar[str] = A_STORED_PAIR
    other_layouts: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self.first_packing = Packing(self.name)

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        """Of one matrix, in the first layout. Without `dtype`, a scale is one element."""
        return rows, 1

    def packing_of(self, weights: Stored) -> Packing:
        return self.first_packing

    def can_pack_as(self, weights: Stored, packing: Packing) -> bool:
        """Whether they keep every value among weights that are packed so."""
        return self.packing_of(weights) == packing

    @abstractmethod
    def sources(self, weights: Stored, packing: Packing) -> Sources: ...

    @abstractmethod
    def check_values(self, name: str, weights: Stored) -> int:
        """Raises on a value that cannot be packed. Warns of groups that packing rounds again, and counts them."""

    @abstractmethod
    def quantize(self, weights: torch.Tensor) -> Stored:
        """Rounds floating [experts, N, K]."""

    def quantize_for(self, weights: torch.Tensor, packing: Packing) -> Stored:
        return self.quantize(weights)

    def quantize_in_bands(self, weights: torch.Tensor, packing: Packing) -> Iterator[tuple[int, Stored]]:
        """The same result a band of rows at a time, each with the number of its first."""
        for band in bands_of(weights.shape[1]):
            yield band.start, self.quantize_for(weights[:, band], packing)

    @abstractmethod
    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Weights:
        """Weights that map unit noise to outputs of a few units, so that a clamp at 10 sometimes acts."""

    def parts(self, name: str, weights: object) -> Stored:
        parts = (weights,) if isinstance(weights, torch.Tensor) else weights
        if isinstance(parts, (tuple, list)) and all(isinstance(part, torch.Tensor) for part in parts):
            if len(parts) in self.part_counts:
                return tuple(parts)
            found = "one tensor" if len(parts) == 1 else f"{len(parts)} tensors"
            raise TypeError(f"{name} is {found}, which {self.title} is not; {self.how_to_pass}")
        raise TypeError(f"{name} is a {type(weights).__name__}, not {self.title}'s tensors; {self.how_to_pass}")

    def with_expert_dimension(self, name: str, weights: object) -> Stored:
        """A matrix is one expert."""
        parts = self.parts(name, weights)
        return tuple(part[None] for part in parts) if all(part.dim() == 2 for part in parts[:2]) else parts

    def check_matrices(self, name: str, weights: Stored, sizes: tuple[int, ...]) -> None:
        """`sizes` ends with N and K."""
        *experts, rows, k = sizes
        check_tensor(f"{name} codes", weights[0], self.code_dtypes, (*experts, rows, k // self.values_per_byte))
        self.check_scales(name, weights, tuple(experts), rows, k)

    def check_scales(self, name: str, weights: Stored, experts: tuple[int, ...], rows: int, k: int) -> None:
        shape = (*experts, *self.scale_shape(rows, k, weights[1].dtype))
        check_tensor(f"{name} scales", weights[1], self.scale_dtypes, shape)

    def check_stored(self, name: str, weights: Stored, gated: bool = False) -> tuple[int, int, int]:
        """Returns the number of experts, N and K."""
        codes, *others = self.parts(name, weights)
        width = "K" if self.values_per_byte == 1 else f"K / {self.values_per_byte}"
        check_tensor(f"{name} codes", codes, self.code_dtypes, ("experts", "N", width))
        experts, rows, k = len(codes), codes.shape[1], self.values_per_byte * codes.shape[2]
        check_range(f"the number of experts in {name}", experts, 1, _native.MAX_EXPERTS)
        check_features(f"K of {name}", k)
        step = _native.FEATURE_STEP * (2 if gated else 1)
        check_range(f"N of {name}", rows, step, 2 * _native.MAX_FEATURES, step)
        self.check_matrices(name, (codes, *others), (experts, rows, k))
        for part in others:
            check_tensor(f"{name} scales", part, [part.dtype], tuple(part.shape), codes.device)
        return experts, rows, k

    @torch.no_grad()
    def validate(self, name: str, weights: Stored) -> int:
        """Both shapes and values, so it waits for the device."""
        self.check_stored(name, weights)
        return self.check_values(name, tuple(weights))


def expert_chunks(weights: Stored) -> Iterator[tuple[slice, Stored]]:
    step = max(1, _CHUNK_BYTES // weights[0][0].numel())
    for first in range(0, len(weights[0]), step):
        chunk = slice(first, first + step)
        yield chunk, tuple(part[chunk] for part in weights)


def require_everywhere(
    name: str, what: str, values: torch.Tensor, is_valid: Callable[[torch.Tensor], torch.Tensor], rule: str
) -> None:
    """Raises on the first of `values`, which are [experts, ...], that is not valid."""
    for chunk, (part,) in expert_chunks((values,)):
        if not (valid := is_valid(part)).all():
            expert, *place = (~valid).nonzero()[0].tolist()
            value = part[(expert, *place)].item()
            raise ValueError(f"{name} has the {what} {value} at expert {chunk.start + expert}, {place}; {rule}")


def rows_with_nan(codes: torch.Tensor) -> torch.Tensor:
    """Of E4M3, with no copy of it: the largest byte is one NaN if it is signed, and the other if it is not."""
    return (codes.view(torch.int8).amax(2) == 0x7F) | (codes.view(torch.uint8).amax(2) == 0xFF)


def refuse_nan_codes(name: str, codes: torch.Tensor) -> None:
    if (has_nan := rows_with_nan(codes)).any():
        expert, row = has_nan.nonzero()[0].tolist()
        raise ValueError(f"{name} holds NaN at expert {expert}, row {row}; pass finite weights")


def check_floating(weights: torch.Tensor, group_size: int = 1) -> torch.Size:
    """A quantizer's argument. Returns its shape."""
    shape = check_tensor("weights", weights, FLOATS, ("experts", "N", "K"), for_kernel=False).shape
    if shape[2] == 0 or shape[2] % group_size:
        raise ValueError(f"weights has K = {shape[2]}; pad it to a positive multiple of {group_size}")
    return shape
