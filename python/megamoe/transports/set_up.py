"""The checks that make a set-up succeed on every rank or raise on every rank."""

from dataclasses import asdict

import torch
import torch.distributed as dist

from megamoe import _version
from megamoe._runtime import groups
from megamoe._runtime.devices import DeviceLike, resolve_device
from megamoe.transports.config import BufferConfig, check_timeout


def refuse_capture(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a buffer cannot be created during CUDA graph capture; create it before the capture begins")


def check_set_up(config: BufferConfig, device: DeviceLike, timeout_s: float) -> torch.device:
    config.validate()
    check_timeout(timeout_s)
    resolved = resolve_device(device)
    refuse_capture(resolved)
    return resolved


def compare_with_peers(group: dist.ProcessGroup | None, config: BufferConfig, device: torch.device) -> None:
    # Plain values, which any release can read. The version comes first, as it would explain any other difference.
    own = {"the version of megamoe": _version.__version__, **asdict(config), "the kind of device": device.type}
    for peer, theirs in enumerate(groups.gather(group, own, device)):
        for name, here in own.items():
            if here != theirs.get(name):
                raise ValueError(
                    f"{name} is {here!r} here but {theirs.get(name)!r} on rank {peer}; use the same on every rank"
                )
