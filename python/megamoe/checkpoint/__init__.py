"""Loads a rank's experts from safetensors files. It needs the `checkpoint` extra."""

from megamoe.checkpoint.folder import CheckpointError
from megamoe.checkpoint.layouts import Sizes
from megamoe.checkpoint.loader import Checkpoint
from megamoe.checkpoint.reading import Experts

__all__ = ["Checkpoint", "CheckpointError", "Experts", "Sizes"]
