"""Steps that the ranks of a process group take together."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def backend_of(group: dist.ProcessGroup, device_type: str) -> str | None:
    """What moves the group's tensors of that kind. `get_backend` cannot say, unless the group was given just one."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return dict(pairs).get(device_type)


def gather(group: dist.ProcessGroup | None, value: T, device: torch.device | None = None) -> list[T]:
    """Every rank's value, in rank order. It is also a barrier, on any process-group back end."""
    if group is None or group.size() == 1:
        return [value]
    values: list[Any] = [None] * group.size()
    on_device = torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()
    with on_device, torch.inference_mode(False):  # Gloo's threads cannot write tensors made in that mode.
        dist.all_gather_object(values, value, group=group)
    return values


def on_every_rank(
    group: dist.ProcessGroup | None,
    step: Callable[[], T],
    device: torch.device | None = None,
    step_name: str = "set-up",
) -> T:
    """Runs a step that ranks take together. If it fails on one rank it raises on all, so that none is left waiting."""
    try:
        result = step()
    except Exception as error:
        gather(group, f"{type(error).__name__}: {error}", device)
        raise
    reports: list[str | None] = gather(group, None, device)
    for rank, report in enumerate(reports):
        if report is not None:
            raise RuntimeError(f"{step_name} failed on rank {rank}: {report}")
    return result
