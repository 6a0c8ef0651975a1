"""Where a checkpoint's files are: in a folder, or in a repository of the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from megamoe._runtime.extras import needing_extra

with needing_extra("checkpoint"):
    import huggingface_hub

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class CheckpointError(ValueError):
    """A checkpoint is incomplete, damaged, or in a layout that megamoe cannot serve."""


class Folder:
    def __init__(self, path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.named = Path(path)
        self.hub_id = None if self.named.exists() else str(path)
        if self.hub_id is not None:
            self.named = _snapshot(self.hub_id, revision, isinstance(path, str))
        elif revision is not None:
            raise ValueError(f"revision is {revision!r}, but {path} is on this machine; leave it out, or name a Hub id")
        # Not resolved: in the Hub's cache, each file is a link to a blob that has neither its name nor its siblings.
        self.path = self.named if self.named.is_dir() else self.named.parent

    def fetch(self, *patterns: str) -> None:
        """Downloads these files, if they are on the Hub and not yet here."""
        if self.hub_id is not None and not all((self.path / pattern).is_file() for pattern in patterns):
            commit = self.path.name
            huggingface_hub.snapshot_download(self.hub_id, revision=commit, allow_patterns=list(patterns))

    def matching(self, pattern: str) -> list[Path]:
        """Without hidden files, such as the ._ companion that macOS gives each file on a foreign disk."""
        return sorted(path for path in self.path.glob(pattern) if not path.name.startswith("."))


def _snapshot(name: str, revision: str | None, may_be_an_id: bool) -> Path:
    missing = f"path is {name}, which does not exist"
    if not (may_be_an_id and _HUB_ID.fullmatch(name)) or Path(name).parent.is_dir():
        raise FileNotFoundError(f"{missing}; name a checkpoint's folder or file, or its id on the Hugging Face Hub")
    small = ["config.json", "hf_quant_config.json", "*.safetensors.index.json"]
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=small))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{missing} here, and the Hugging Face Hub did not give it ({error}); check the name and your access"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if (first := found.setdefault(key, value)) is not value and first != value:
                raise CheckpointError(f"{path} gives {key} twice, as {first!r} and as {value!r}; delete one")
        return found

    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=without_conflicts)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); correct it, or download it again") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} holds a {type(document).__name__}, not a JSON object; download it again")
    return document
