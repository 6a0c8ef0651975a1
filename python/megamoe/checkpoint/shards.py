"""The safetensors files of a checkpoint, opened only when one of their tensors is asked for."""

import json
import re
import warnings
from pathlib import Path, PurePath
from typing import Any

import torch

from megamoe._runtime.extras import needing_extra
from megamoe.checkpoint.folder import CheckpointError, Folder, read_json

with needing_extra("checkpoint"):
    from safetensors import SafetensorError, safe_open

_WHOLE, _INDEX_SUFFIX = "model.safetensors", ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_MOST_MAPPED_BYTES = 1 << 20  # What has been read counts as the process's memory until its file is unmapped.


class Shards:
    def __init__(self, folder: Folder) -> None:
        self._folder, self.source = folder, folder.named
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self.is_whole_model = True  # A file that is named alone may hold some of the layers.
        if self.source.is_dir():
            self.files = self._read_folder()
        elif self.source.suffix == ".json":
            self.files = self._read_index(self.source)
        elif shard := _NUMBERED_SHARD.fullmatch(self.source.name):
            self.files = self._read_with_siblings(shard)
        else:
            self.files, self.is_whole_model = self._read_headers([self.source]), False

    def _read_folder(self) -> dict[str, Path]:
        indexes = self._folder.matching(f"*{_INDEX_SUFFIX}")
        indexes = [index for index in indexes if index.name == f"model{_INDEX_SUFFIX}"] or indexes
        if len(indexes) > 1:
            raise CheckpointError(f"{self.source} has the indexes {[index.name for index in indexes]}; name one")
        self._folder.fetch(_WHOLE if indexes else "*.safetensors")
        paths, whole = self._folder.matching("*.safetensors"), self.source / _WHOLE
        listed = self._read_index(indexes[0]) if indexes else {}
        if whole in listed.values() and whole in paths:
            return listed | self._read_headers([whole])
        sharded = indexes or [path for path in paths if _NUMBERED_SHARD.fullmatch(path.name)]
        if whole in paths and sharded:
            warnings.warn(
                f"{self.source} has two saves, {_WHOLE} and {sharded[0].name}. megamoe reads the former, as "
                "transformers does; to read the latter, name that file",
                stacklevel=4,
            )
            return self._read_headers([whole])
        self.source = indexes[0] if indexes else self.source
        return listed if indexes else self._read_headers(paths)

    def _read_with_siblings(self, shard: re.Match[str]) -> dict[str, Path]:
        index = self._folder.path / f"{shard['stem']}{_INDEX_SUFFIX}"
        if index.is_file() and self.source in (files := self._read_index(index)).values():
            self.source = index
            return files
        matches = filter(None, (_NUMBERED_SHARD.fullmatch(path.name) for path in self._folder.matching("*")))
        siblings = [each[0] for each in matches if each.group("stem", "count") == shard.group("stem", "count")]
        self.source = self._folder.path
        return self._read_headers([self.source / name for name in siblings])

    def _read_index(self, index: Path) -> dict[str, Path]:
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
            raise CheckpointError(f"{index} has no weight_map of file names; name a *{_INDEX_SUFFIX} or a folder")
        paths = {file: self._folder.path / file for file in sorted(set(places.values()))}
        for file in paths:
            if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
                raise CheckpointError(f"{index} names {file}, which is outside its folder; put the file beside it")
        return {tensor: paths[file] for tensor, file in places.items()}

    def _read_headers(self, paths: list[Path]) -> dict[str, Path]:
        if not paths:
            raise CheckpointError(f"{self.source} has no .safetensors file; name the folder that has the weights")
        self._check_numbering(paths)
        files: dict[str, Path] = {}
        for path in paths:
            for tensor in self._handle(path, None).keys():  # noqa: SIM118 (it is no dict)
                if files.setdefault(tensor, path) != path:
                    raise CheckpointError(f"{tensor} is in both {files[tensor]} and {path}; name one, or add an index")
            self.close()
        return files

    def _check_numbering(self, paths: list[Path]) -> None:
        """With no index, a missing file would pass for a model with fewer layers or experts."""
        names = {path.name for path in paths}
        matches = filter(None, map(_NUMBERED_SHARD.fullmatch, names))
        for stem, width, count in sorted({(each["stem"], len(each["number"]), each["count"]) for each in matches}):
            # From 0, some writers stop before the count, and gpt-oss at it. The config tells if that last one is lost.
            counts_from_0 = f"{stem}-{0:0{width}}-of-{count}.safetensors" in names
            for number in range(1, int(count) + (not counts_from_0)):
                if (name := f"{stem}-{number:0{width}}-of-{count}.safetensors") not in names:
                    raise CheckpointError(
                        f"{self.source} lacks {name}, and has no index to say which tensors that holds; "
                        "name a folder with every shard, or with the index"
                    )

    def _handle(self, path: Path, tensor: str | None) -> Any:
        if path not in self._open:
            self._folder.fetch(str(path.relative_to(self._folder.path)))
            if not path.is_file():
                listed = f", and {self.source.name} puts {tensor} in it" if tensor else ""
                raise CheckpointError(f"{path} is missing{listed}; download it")
            try:
                self._open[path] = safe_open(path, framework="pt", device="cpu")
            except SafetensorError as error:
                needed = f", so {tensor} cannot be read" if tensor else ""
                raise CheckpointError(f"{path} {_diagnose(path, error)}{needed}; download it again") from error
        return self._open[path]

    def _slice(self, tensor: str) -> Any:
        if tensor not in self.files:
            raise CheckpointError(f"{tensor} is not in {self.source}; download every file of the checkpoint")
        path = self.files[tensor]
        try:
            return self._handle(path, tensor).get_slice(tensor)
        except SafetensorError as error:
            raise CheckpointError(
                f"{tensor} is not in {path}, where {self.source.name} puts it; download both from the same revision"
            ) from error

    def where(self, tensor: str) -> str:
        return f"{tensor} in {self.files[tensor]}"

    def describe(self, tensor: str) -> tuple[str, list[int]]:
        """The dtype, by its safetensors name, and the shape. It reads only the header."""
        part = self._slice(tensor)
        return part.get_dtype(), part.get_shape()

    def read(self, tensor: str, index: int | None = None) -> torch.Tensor:
        """All of a tensor, or one index of its first dimension."""
        with torch.device("cpu"):  # whatever the default device is
            values: torch.Tensor = self._slice(tensor)[... if index is None else index]
        self._mapped_bytes += values.nbytes
        return values

    def trim(self) -> None:
        """Between matrices. Within one, a second mapping would count the pages around its tensors twice."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.close()

    def close(self) -> None:
        """Unmaps the files. Later reads open them again."""
        self._open.clear()
        self._mapped_bytes = 0


def _diagnose(path: Path, error: Exception) -> str:
    """safetensors does not say which tensor a short file has lost."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if size < 8 + header_bytes <= _MAX_HEADER_BYTES:
            return f"is truncated: it ends after {size} bytes, within its header"
        try:
            entries = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
            entries.pop("__metadata__", None)
            ends = {tensor: 8 + header_bytes + entry["data_offsets"][1] for tensor, entry in entries.items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            ends = {}
    if lost := [tensor for tensor, end in ends.items() if end > size]:
        first = min(lost, key=ends.__getitem__)
        return f"is truncated: it ends after {size} of {max(ends.values())} bytes, within {first}"
    return f"is not a valid safetensors file ({error})"
