"""Steps between calls that go over the buffer's process group. Each waits for the other ranks."""

import torch
import torch.distributed as dist

from megamoe._runtime.groups import backend_of
from megamoe.buffer import SymmBuffer


def group_of(buffer: SymmBuffer, purpose: str, alternative: str = "") -> dist.ProcessGroup | None:
    """None for a single rank."""
    buffer.native()
    if buffer.num_ranks == 1:
        return None
    if buffer.group is None:
        raise ValueError(
            f"buffer is one of {buffer.num_ranks} LocalRanks, which have no process group to {purpose} over; "
            f"run the ranks as processes{alternative}"
        )
    return buffer.group


def carrier_of(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where a group's tensors must be. Gloo moves all data through the host."""
    return device if device.type == "cuda" and backend_of(group, "cuda") == "nccl" else torch.device("cpu")


@torch.inference_mode(False)  # Gloo's threads cannot write tensors made in that mode.
def largest(group: dist.ProcessGroup | None, value: int, device: torch.device) -> int:
    if group is None:
        return value
    values = torch.tensor([value], device="cpu" if backend_of(group, "cpu") else device)
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return int(values)
