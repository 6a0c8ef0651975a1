"""The tensors in which each quantization tool stores one matrix, and how they become an encoding's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megamoe._native import BLOCK_ROWS, GROUP_K
from megamoe._runtime.checks import FLOATS, Stored
from megamoe.formats.encoding import Encoding
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import bands_of, two_a_byte
from megamoe.formats.table import ENCODINGS

Shape = tuple[int, ...]
Tensors = dict[str, torch.Tensor]  # by role

_WORD_CODES = 8  # four-bit ones in an int32
_MIDDLE_CODE, _MOST_CODE = 8, 15
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of eight neighbours
_WORDS, _INDICES = (torch.int32,), (torch.int32, torch.int64)
_SCALE_SUFFIXES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv", "scales")


class Part(NamedTuple):
    suffixes: tuple[str, ...]  # any of which may end its name
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[Shape, ...]  # any of which it may have, apart from dimensions of size 1
    is_optional: bool = False


@dataclass(frozen=True)
class Scheme(ABC):
    @property
    @abstractmethod
    def encoding(self) -> Encoding: ...

    @abstractmethod
    def parts(self, rows: int, k: int) -> dict[str, Part]:
        """By role. Every scheme has "codes"."""

    def matrix_sizes(self, codes: Shape) -> tuple[int, int]:
        """N and K, from the shape of the codes."""
        return codes[0], math.prod(codes[1:]) * self.encoding.values_per_byte

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        """One matrix as the encoding takes it. Raises ValueError on values that the scheme rules out."""
        return tensors["codes"].reshape(rows, -1), tensors["scales"].reshape(self.parts(rows, k)["scales"].shapes[0])

    def pieces(self, tensors: Tensors, rows: int, k: int) -> Iterator[tuple[int, Stored]]:
        """The same as runs of rows, each with the number of its first. None holds a copy of all the codes."""
        yield 0, self.stored(tensors, rows, k)

    def packing(self, k: int, has_bf16_scales: bool) -> Packing:
        return self.encoding.first_packing

    def __str__(self) -> str:
        return self.encoding.title


@dataclass(frozen=True)
class Floating(Scheme):
    encoding = ENCODINGS["bf16"]

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        return {"codes": Part(("weight",), FLOATS, ((rows, k),))}

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        if not all(extreme.isfinite() for extreme in (tensors["codes"].amin(), tensors["codes"].amax())):
            raise ValueError("holds NaN or infinity; download it again")
        return (tensors["codes"],)

    def __str__(self) -> str:
        return "not quantized"


@dataclass(frozen=True)
class Mxfp4(Scheme):
    encoding = ENCODINGS["mxfp4"]

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        shapes = (rows, k // 2), (rows, k // GROUP_K, GROUP_K // 2)  # The second is gpt-oss's.
        return {
            "codes": Part(("weight", "weight_packed", "blocks"), self.encoding.code_dtypes, shapes),
            "scales": Part(_SCALE_SUFFIXES, self.encoding.scale_dtypes, (self.encoding.scale_shape(rows, k),)),
        }


@dataclass(frozen=True)
class BlockedFp8(Scheme):
    block: tuple[int, int] = (BLOCK_ROWS, BLOCK_ROWS)

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS["mxfp8" if self.block[1] == GROUP_K else "block_fp8"]

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        grid = -(-rows // self.block[0]), -(-k // self.block[1])
        return {
            "codes": Part(("weight",), self.encoding.code_dtypes, ((rows, k),)),
            "scales": Part(_SCALE_SUFFIXES, self.encoding.scale_dtypes, (grid,)),
        }

    def packing(self, k: int, has_bf16_scales: bool) -> Packing:
        return Packing(self.encoding.other_layouts[0]) if self.block[0] == GROUP_K else self.encoding.first_packing

    def __str__(self) -> str:
        return f"FP8 in blocks of {self.block[0]} x {self.block[1]}"


@dataclass(frozen=True)
class RowFp8(Scheme):
    encoding = ENCODINGS["row_fp8"]

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        return {
            "codes": Part(("weight",), self.encoding.code_dtypes, ((rows, k),)),
            "scales": Part(_SCALE_SUFFIXES, (*FLOATS, torch.float8_e8m0fnu), ((rows, 1), ())),
        }

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        return tensors["codes"], tensors["scales"].float().reshape(-1, 1).expand(rows, 1)

    def __str__(self) -> str:
        return "FP8 with a scale for each row or tensor"


@dataclass(frozen=True)
class Nvfp4(Scheme):
    factor_divides: bool  # in compressed-tensors, and multiplies in Model Optimizer
    encoding = ENCODINGS["nvfp4"]

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        codes, factor = (
            ("weight_packed", "weight_global_scale") if self.factor_divides else ("weight", "weight_scale_2")
        )
        return {
            "codes": Part((codes,), self.encoding.code_dtypes, ((rows, k // 2),)),
            "scales": Part(("weight_scale",), self.encoding.scale_dtypes, (self.encoding.scale_shape(rows, k),)),
            "factor": Part((factor,), FLOATS, ((),)),
        }

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        factor = tensors["factor"].float().reshape(1)
        if not factor.isfinite():
            raise ValueError(f"has the global scale {factor.item()}; download it again")
        return *super().stored(tensors, rows, k), 1 / factor if self.factor_divides else factor


@dataclass(frozen=True)
class Int4(Scheme):
    group_size: int | None  # None is a whole row.
    is_symmetric: bool
    encoding = ENCODINGS["int4"]

    def groups_in(self, k: int) -> int:
        return -(-k // (self.group_size or k))

    def _checked(
        self, codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None, tensors: Tensors
    ) -> Stored:
        k = 2 * codes.shape[1]
        size = self.group_size or k
        if (groups := tensors.get("order")) is not None and not torch.equal(
            groups.long(), torch.arange(k, device=groups.device) // size
        ):
            raise ValueError("has its K reordered by g_idx, which megamoe does not undo; quantize without act-order")
        if self.is_symmetric and zero_points is not None and (zero_points != _MIDDLE_CODE).any():
            raise ValueError(
                f"has zero points other than {_MIDDLE_CODE}, but the config calls it symmetric; correct that"
            )
        per_group = [scales] if self.is_symmetric or zero_points is None else [scales, zero_points]
        # If the last group is short, all are cut to a size that divides K.
        cut = math.gcd(size, k)
        return codes, *(part.repeat_interleave(size // cut, 1)[:, : k // cut] for part in per_group)

    def packing(self, k: int, has_bf16_scales: bool) -> Packing:
        size = math.gcd(self.group_size or k, k)
        if size == GROUP_K and self.is_symmetric and has_bf16_scales:
            return self.encoding.first_packing
        return Packing(self.encoding.other_layouts[0], size, not self.is_symmetric)

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size else "a scale for each row"
        return f"INT4 with {groups} and {'no ' * self.is_symmetric}zero points"


@dataclass(frozen=True)
class CompressedInt4(Int4):
    def parts(self, rows: int, k: int) -> dict[str, Part]:
        groups = self.groups_in(k)
        return {
            "codes": Part(("weight_packed",), _WORDS, ((rows, k // _WORD_CODES),)),
            "scales": Part(("weight_scale",), FLOATS, ((rows, groups),)),
            "zero points": Part(("weight_zero_point",), _WORDS, ((rows // _WORD_CODES, groups),), self.is_symmetric),
            "shape": Part(("weight_shape",), _INDICES, ((2,),), True),
            "order": Part(("weight_g_idx",), _INDICES, ((k,),), True),
        }

    def matrix_sizes(self, codes: Shape) -> tuple[int, int]:
        return codes[0], codes[1] * _WORD_CODES

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        if "shape" in tensors and tensors["shape"].tolist() != [rows, k]:
            raise ValueError(f"has the weight_shape {tensors['shape'].tolist()}, not {[rows, k]}; check the download")
        zeros = tensors.get("zero points")
        zeros = None if zeros is None else _nibbles(zeros.reshape(-1, self.groups_in(k)).T).T
        return self._checked(_bytes(tensors["codes"]), tensors["scales"].reshape(rows, -1), zeros, tensors)


@dataclass(frozen=True)
class TransposedInt4(Int4):
    """N is the last dimension of its tensors."""

    def pieces(self, tensors: Tensors, rows: int, k: int) -> Iterator[tuple[int, Stored]]:
        def cut(role: str, band: slice) -> torch.Tensor:
            if role == "order":
                return tensors[role]
            columns = self.parts(rows, k)[role].shapes[0][1]
            return tensors[role].reshape(-1, columns)[:, band.start * columns // rows : band.stop * columns // rows]

        for band in bands_of(rows):
            yield band.start, self.stored({role: cut(role, band) for role in tensors}, band.stop - band.start, k)


@dataclass(frozen=True)
class Gptq(TransposedInt4):
    zero_point_offset: int  # The first format stores each less 1.

    def parts(self, rows: int, k: int) -> dict[str, Part]:
        groups = self.groups_in(k)
        return {
            "codes": Part(("qweight",), _WORDS, ((k // _WORD_CODES, rows),)),
            "scales": Part(("scales",), FLOATS, ((groups, rows),)),
            "zero points": Part(("qzeros",), _WORDS, ((groups, rows // _WORD_CODES),), self.is_symmetric),
            "order": Part(("g_idx",), _INDICES, ((k,),), True),
        }

    def matrix_sizes(self, codes: Shape) -> tuple[int, int]:
        return codes[1], codes[0] * _WORD_CODES

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        if (zeros := tensors.get("zero points")) is not None:
            zeros = _nibbles(zeros.reshape(self.groups_in(k), -1)).T + self.zero_point_offset
            if (zeros > _MOST_CODE).any():
                raise ValueError(
                    "has a zero point that is stored as 15, which GPTQ's readers take for either 0 or 16; "
                    "save the model with checkpoint_format gptq_v2"
                )
        return self._checked(_bytes(tensors["codes"].T), tensors["scales"].reshape(-1, rows).T, zeros, tensors)


@dataclass(frozen=True)
class Awq(TransposedInt4):
    def parts(self, rows: int, k: int) -> dict[str, Part]:
        groups = self.groups_in(k)
        return {
            "codes": Part(("qweight",), _WORDS, ((k, rows // _WORD_CODES),)),
            "scales": Part(("scales",), FLOATS, ((groups, rows),)),
            "zero points": Part(("qzeros",), _WORDS, ((groups, rows // _WORD_CODES),), self.is_symmetric),
        }

    def matrix_sizes(self, codes: Shape) -> tuple[int, int]:
        return codes[1] * _WORD_CODES, codes[0]

    def stored(self, tensors: Tensors, rows: int, k: int) -> Stored:
        if (zeros := tensors.get("zero points")) is not None:
            zeros = _nibbles(zeros).reshape(-1, _WORD_CODES)[:, _AWQ_PLACES].reshape(-1, rows).T
        words = _bytes(tensors["codes"]).reshape(k, rows // _WORD_CODES, -1)
        codes = words.new_empty((rows, k // 2))
        for neighbour, place in enumerate(_AWQ_PLACES):  # one at a time, since nibbles take twice the bytes
            codes[neighbour::_WORD_CODES] = two_a_byte((words[..., place // 2] >> place % 2 * 4).bitwise_and_(15).T)
        return self._checked(codes, tensors["scales"].reshape(-1, rows).T, zeros, tensors)


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.reshape(-1).view(torch.uint8).reshape(len(words), -1)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Each row's, from the lowest of its first word."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
