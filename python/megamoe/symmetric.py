"""Where programs written against 0.4 find these names."""

from megamoe._runtime.anonymous_file import anonymous_file
from megamoe._runtime.groups import gather, on_every_rank
from megamoe.transports.local import allocate_in_process
from megamoe.transports.symmetric import SHARED_GPU_VARIABLE, allocate
from megamoe.transports.workspace import SymmetricMemory

__all__ = [
    "SHARED_GPU_VARIABLE",
    "SymmetricMemory",
    "allocate",
    "allocate_in_process",
    "anonymous_file",
    "gather",
    "on_every_rank",
]
