"""Memory that another process can open through /proc."""

import ctypes
import os

_MFD_CLOEXEC = 1


def anonymous_file(name: str) -> int:
    """The descriptor of a private file in memory, which leaves no name behind, however the process ends."""
    # Not os.memfd_create, which a Python that was built for old systems lacks, as conda-forge's is.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot create a file in memory: {os.strerror(ctypes.get_errno())}")
    os.fchmod(descriptor, 0o600)
    return descriptor
