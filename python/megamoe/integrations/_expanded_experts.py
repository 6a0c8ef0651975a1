"""Checks the floating experts that transformers has made of quantized ones, since it drops some kinds of scale."""

import math
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from transformers.utils import CONFIG_NAME, cached_file

from megamoe.checkpoint import Checkpoint, CheckpointError
from megamoe.integrations._experts_module import ExpertsModule
from megamoe.integrations._stored_experts import layers_matching

# A dropped scale makes weights hundreds of times too large. Training or merging them since does nothing like it.
_MOST_GROWTH = 8.0
_MOST_CHANGE = 0.5


def check_expanded(source: str, modules: list[ExpertsModule]) -> None:
    """Against one matrix of each encoding in the model's files, if those are on this machine and megamoe reads them.

    The model's config cannot tell: it lacks the quantization if that was undone in loading, or is in another file.
    """
    floating = [experts for experts in modules if experts.encoding is None]
    if not (floating and source and (checkpoint := _find(source))):
        return
    seen = {"bf16"}
    for experts in floating:
        with suppress(CheckpointError):
            for layer in layers_matching(checkpoint, experts)[:1]:
                if (encoding := checkpoint.encoding(layer)) not in seen:
                    seen.add(encoding)
                    _compare(experts, checkpoint.read_matrix(layer, 0, "down"), encoding, source)


def _find(source: str) -> Checkpoint | None:
    with suppress(OSError, ValueError):
        if config := cached_file(source, CONFIG_NAME, local_files_only=True):
            return Checkpoint(Path(config).parent)
    return None


def _compare(experts: ExpertsModule, stored: torch.Tensor, encoding: str, source: str) -> None:
    loaded = experts.read("down_proj", slice(1), stored.device)[0].double()
    what, remedy = f"the {encoding} experts in {source!r}", f"pass checkpoint={source!r}, which reads them as stored"
    if _MOST_GROWTH < (growth := float(_rms(loaded) / _rms(stored))) < math.inf:
        raise ValueError(
            f"{experts.name} is {growth:.0f} times as large as {what}, so transformers has dropped a scale; "
            f"{remedy}. To train, start from the unquantized model"
        )
    if not experts.is_sharded and loaded.shape == stored.shape and _rms(loaded - stored) > _MOST_CHANGE * _rms(stored):
        warnings.warn(f"{experts.name} is unlike {what}. Unless you have replaced them, {remedy}", stacklevel=7)


def _rms(weights: torch.Tensor) -> torch.Tensor:
    return weights.square().mean().sqrt()
