"""Loads a rank's experts from safetensors files. It needs the `checkpoint` extra."""

from megamoe.checkpoint.layouts import Sizes
from megamoe.checkpoint.loader import Checkpoint, Experts
from megamoe.checkpoint.shards import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "Experts", "Sizes"]
