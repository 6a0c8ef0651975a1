"""Checks one layer's tensors against what the configs declare, and reads them."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch

from megamoe._native import FEATURE_STEP
from megamoe._runtime.checks import FLOATS, Stored
from megamoe.checkpoint.families import GPT_OSS, Family
from megamoe.checkpoint.folder import CheckpointError
from megamoe.checkpoint.names import ExpertNames
from megamoe.checkpoint.quantization import Declared, Module, Quantization
from megamoe.checkpoint.schemes import Part, Scheme, Shape
from megamoe.checkpoint.shards import Shards
from megamoe.formats.encoding import Encoding
from megamoe.formats.packing import Packing

_PROJECTION_SETS = (("gate", "up", "down"), ("gate_up", "down"), ("up", "down"))
# As safetensors names them.
_DTYPES = {
    "I8": torch.int8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Sizes(NamedTuple):
    num_experts: int
    hidden: int
    intermediate_hidden: int


class StoredLayer:
    """One layer's routed experts or its shared one. One `expert` tells of all, so a rank opens no file but its own."""

    def __init__(
        self,
        names: ExpertNames,
        shards: Shards,
        quantization: Quantization,
        family: Family,
        predicts: bool,
        expert: int,
    ) -> None:
        self.names, self._shards = names, shards
        # For an expert that the names lack, any will do: the caller then finds that it asked for too many.
        self._expert = expert if expert in range(names.num_numbered) else 0
        self.projections = self._find_projections()  # The down projection is last.
        self.family = family_with(names, family)
        self._declared = {
            each: quantization.declared(
                Module(names.module(self._expert, each), names.is_shared, names.is_stacked, predicts)
            )
            for each in self.projections
        }
        self.schemes = {each: self._find_scheme(each, declared) for each, declared in self._declared.items()}
        if self.schemes[self.projections[0]] != self.schemes[self.projections[-2]]:
            raise CheckpointError(
                f"{self.where('gate')} is {self.schemes['gate']}, but the up projection is {self.schemes['up']}; "
                "megamoe runs them as one matrix, so quantize both alike"
            )
        self._is_transposed = self._find_transposition()
        codes = self._shards.describe(self._codes("down"))[1]
        num_experts = codes[0] if names.is_stacked else max(names.num_numbered, 1)
        self.sizes = Sizes(num_experts, *self._matrix_sizes("down", self._is_transposed))

    def _find_projections(self) -> tuple[str, ...]:
        names = self.names
        if names.unknown:
            raise self._unknown(names.unknown[0])
        for projections in _PROJECTION_SETS:
            if set(projections) == set(names.matrices):
                return projections
        stems = [each.stem for each in names.matrices.values()]
        raise CheckpointError(
            f"{names.owner} in {self._shards.source} has the projections {stems}, which make no expert; "
            "download every file of the checkpoint"
        )

    def _unknown(self, tensor: str) -> CheckpointError:
        return CheckpointError(
            f"{self._shards.where(tensor)} is in no layout that megamoe knows, and may change the experts' arithmetic; "
            "delete it if it does not"
        )

    def _find_scheme(self, projection: str, declared: Declared) -> Scheme:
        endings = self.names.matrices[projection].endings

        def misfits(scheme: Scheme) -> tuple[bool, int]:
            parts = scheme.parts(FEATURE_STEP, FEATURE_STEP)
            codes = self._ending(projection, parts["codes"])
            dtype = codes and self._shards.describe(self.names.tensor(self._expert, codes))[0]
            known = {"bias", *(suffix for part in parts.values() for suffix in part.suffixes)}
            return _DTYPES.get(dtype or "") not in parts["codes"].dtypes, len(set(endings) - known)

        scheme = min(declared.schemes, key=misfits)
        parts = scheme.parts(FEATURE_STEP, FEATURE_STEP)
        used = {role: self._ending(projection, part) for role, part in parts.items()}
        if misfits(scheme)[0] or any(used[role] is None and not part.is_optional for role, part in parts.items()):
            examples = (self.names.examples[ending] for ending in endings.values())
            found = ", ".join(f"{name} ({self._shards.describe(name)[0]})" for name in examples)
            module, stated = self.names.module(self._expert, projection), " or ".join(map(str, declared.schemes))
            raise CheckpointError(
                f"{declared.source} makes {module} {stated}, but "
                f"{self._shards.source} has {found}; use the configs that were saved with these weights"
            )
        for suffix, ending in endings.items():
            if ending not in used.values() and suffix != "bias":
                raise self._unknown(self.names.examples[ending])
        return scheme

    def _ending(self, projection: str, part: Part) -> str | None:
        endings = self.names.matrices[projection].endings
        return next((endings[suffix] for suffix in part.suffixes if suffix in endings), None)

    def _codes(self, projection: str) -> str:
        part = self.schemes[projection].parts(FEATURE_STEP, FEATURE_STEP)["codes"]
        return self.names.tensor(self._expert, self._ending(projection, part) or "")

    def where(self, projection: str = "down") -> str:
        return self._shards.where(self._codes(projection))

    def dtype(self, projection: str) -> torch.dtype:
        return _DTYPES[self._shards.describe(self._codes(projection))[0]]

    def packing(self, projection: str, encoding: Encoding) -> Packing:
        """One that holds the scales of both the gate and the up projection as they are."""
        scheme, stems = self.schemes[projection], ["down"] if projection == "down" else self.projections[:-1]
        if encoding is not scheme.encoding:
            return encoding.first_packing
        return scheme.packing(self.shape_of(projection)[1], self._dtypes("scales", stems) == {torch.bfloat16})

    def bias_dtype(self, is_down: bool) -> torch.dtype | None:
        dtypes = self._dtypes("bias", ["down"] if is_down else self.projections[:-1])
        return torch.float32 if len(dtypes) > 1 else next(iter(dtypes), None)

    def _dtypes(self, role: str, projections: Iterable[str]) -> set[torch.dtype]:
        endings = (parts[role][1] for parts in map(self._parts, projections) if role in parts)
        return {_DTYPES[self._shards.describe(self.names.tensor(self._expert, each))[0]] for each in endings}

    def _matrix_sizes(self, projection: str, is_transposed: bool) -> tuple[int, int]:
        whole = self._shards.describe(self._codes(projection))[1]
        shape = tuple(whole[self.names.is_stacked :])
        if len(shape) not in (2, 3) or 0 in whole:
            raise CheckpointError(f"{self.where(projection)} has shape {whole}, which is no matrix; check the download")
        return self.schemes[projection].matrix_sizes(shape[::-1] if is_transposed else shape)

    def _find_transposition(self) -> bool:
        """One stack cannot tell when it is square, but only one reading makes [2I, H] and [H, I] of the two."""
        if not self.names.is_stacked or "gate_up" not in self.projections:
            return False
        hidden, intermediate = self._matrix_sizes("down", True)
        return self._matrix_sizes("gate_up", True) == (2 * intermediate, hidden)

    def shape_of(self, projection: str) -> tuple[int, int]:
        _, hidden, intermediate = self.sizes
        return (
            (hidden, intermediate) if projection == "down" else ((1 + (projection == "gate_up")) * intermediate, hidden)
        )

    def _parts(self, projection: str) -> dict[str, tuple[Part, str]]:
        """Those that this checkpoint has, with their endings."""
        rows, k = self.shape_of(projection)
        parts = self.schemes[projection].parts(rows, k) | {"bias": Part(("bias",), FLOATS, ((rows,),))}
        return {role: (part, ending) for role, part in parts.items() if (ending := self._ending(projection, part))}

    def check(self, experts: Iterable[int]) -> None:
        """That each tensor of these experts is there, with its dtype and shape. It reads only headers."""
        leading = [self.sizes.num_experts] if self.names.is_stacked else []
        parts = [(projection, *found) for projection in self.projections for found in self._parts(projection).values()]
        for expert, (projection, part, ending) in product([0] if leading else experts, parts):
            tensor = self.names.tensor(expert, ending)
            dtype, shape = self._shards.describe(tensor)
            # The packed layout follows the first expert's dtype, and would round another's.
            first, _ = self._shards.describe(self.names.tensor(self._expert, ending))
            dtypes = [name for name, each in _DTYPES.items() if each in part.dtypes]
            dtypes = [first] if first in dtypes and _DTYPES[first] in FLOATS else dtypes
            shapes = [[*leading, *(each[::-1] if self._is_transposed else each)] for each in part.shapes]
            if dtype not in dtypes or _squeezed(shape) not in map(_squeezed, shapes):
                raise CheckpointError(
                    f"{self._shards.where(tensor)} is {dtype} {shape}, but the layer is {self.schemes[projection]}, "
                    f"which calls for {' or '.join(dtypes)} {shapes[0]}; check the download, and that "
                    f"{self._declared[projection].source} is its own"
                )

    def read(self, expert: int, projection: str, device: torch.device) -> Iterator[tuple[int, Stored]]:
        """One expert's matrix as runs of rows, each with the number of its first. The gate rows count first."""
        scheme, (rows, k) = self.schemes[projection], self.shape_of(projection)
        self._shards.trim()
        names = {role: self.names.tensor(expert, ending) for role, (_, ending) in self._parts(projection).items()}
        tensors = {role: self._read(name, expert, device) for role, name in names.items() if role != "bias"}
        try:
            for first_row, stored in scheme.pieces(tensors, rows, k):
                if self._interleaves(projection):
                    yield first_row // 2, self._every_other_row(stored, 0)
                    yield (rows + first_row) // 2, self._every_other_row(stored, 1)
                else:
                    yield first_row, stored
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{self._shards.where(names['codes'])} {error}") from None

    def read_bias(self, expert: int, projection: str, device: torch.device) -> torch.Tensor | None:
        if (found := self._parts(projection).get("bias")) is None:
            return None
        name = self.names.tensor(expert, found[1])
        bias = self._read(name, expert, device).flatten()
        if not bias.isfinite().all():
            raise CheckpointError(f"{self._shards.where(name)} holds NaN or infinity; download it again")
        return torch.cat([bias[0::2], bias[1::2]]) if self._interleaves(projection) else bias

    def _read(self, name: str, expert: int, device: torch.device) -> torch.Tensor:
        tensor = self._shards.read(name, expert if self.names.is_stacked else None).to(device)
        return tensor.mT if self._is_transposed and tensor.dim() == 2 else tensor

    def _interleaves(self, projection: str) -> bool:
        return projection == "gate_up" and self.family.interleaves_gates

    def _every_other_row(self, stored: Stored, first: int) -> Stored:
        if any(part.dim() > 1 and len(part) != len(stored[0]) for part in stored):
            raise CheckpointError(
                f"{self.where('gate_up')} has gates and ups that alternate within blocks of one scale, which megamoe "
                "cannot separate; use a checkpoint with scales for each row"
            )
        return tuple(part[first::2] if part.dim() > 1 else part for part in stored)

    def where_scales(self, expert: int, projection: str) -> str:
        return self._shards.where(self.names.tensor(expert, self._parts(projection)["scales"][1]))


def family_with(names: ExpertNames, family: Family) -> Family:
    """gpt-oss is known by its tensors, too."""
    return GPT_OSS if any("blocks" in matrix.endings for matrix in names.matrices.values()) else family


def _squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)
