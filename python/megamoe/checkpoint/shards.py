"""The safetensors files of a checkpoint, opened only when one of their tensors is asked for."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from megamoe._runtime.extras import needing_extra

with needing_extra("checkpoint"):
    from safetensors import SafetensorError, safe_open

_INDEX_SUFFIX = ".safetensors.index.json"
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)\.safetensors")
_MAX_HEADER_BYTES = 100_000_000  # the format's limit


class CheckpointError(ValueError):
    """A checkpoint is incomplete, damaged, or in a layout that megamoe cannot serve."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); download it again") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} holds a {type(document).__name__}, not a JSON object; download it again")
    return document


class Shards:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.source = Path(path)
        if not self.source.exists():
            raise FileNotFoundError(f"path is {self.source}, which does not exist; name a checkpoint's folder or file")
        self.folder = self.source if self.source.is_dir() else self.source.parent
        self._open: dict[Path, Any] = {}
        indexes = sorted(self.source.glob(f"*{_INDEX_SUFFIX}")) if self.source.is_dir() else []
        if len(indexes) > 1:
            raise CheckpointError(f"{self.source} has the indexes {[index.name for index in indexes]}; name one")
        self.source = indexes[0] if indexes else self.source
        self.files = self._read_index() if self.source.suffix == ".json" else self._read_headers()

    def _read_index(self) -> dict[str, Path]:
        places = read_json(self.source).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
            raise CheckpointError(f"{self.source} has no weight_map of file names; name a *{_INDEX_SUFFIX} or a folder")
        paths = {file: self.folder / file for file in set(places.values())}
        return {tensor: paths[file] for tensor, file in places.items()}

    def _read_headers(self) -> dict[str, Path]:
        paths = sorted(self.source.glob("*.safetensors")) if self.source.is_dir() else [self.source]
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
        for match in filter(None, (_NUMBERED_SHARD.fullmatch(name) for name in sorted(names))):
            stem, width, count = match["stem"], len(match["number"]), match["count"]
            first = 0 if f"{stem}-{0:0{width}}-of-{count}.safetensors" in names else 1  # gpt-oss counts from 0.
            for number in range(first, first + int(count)):
                if (name := f"{stem}-{number:0{width}}-of-{count}.safetensors") not in names:
                    raise CheckpointError(
                        f"{self.source} lacks {name}, and has no index to say which tensors that holds; "
                        "name a folder with every shard, or with the index"
                    )

    def _handle(self, path: Path, tensor: str | None) -> Any:
        if path not in self._open:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing, and {self.source.name} puts {tensor} in it; download it")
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
            values: torch.Tensor = self._slice(tensor)[slice(None) if index is None else index]
        return values

    def close(self) -> None:
        """Unmaps the files. Later reads open them again."""
        self._open.clear()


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
