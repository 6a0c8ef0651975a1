"""DeepGEMM's helpers for scripts that spawn their ranks."""

import os

import torch
import torch.distributed as dist

from megamoe._native import MAX_RANKS
from megamoe._runtime import groups
from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import resolve_device
from megamoe._runtime.processes import device_of, master_address
from megamoe.transports import symmetric

_local_rank = 0


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, dist.ProcessGroup]:
    """Makes the default group at MASTER_ADDR and MASTER_PORT, and sets the current and the default device.

    Returns the rank, the number of ranks and the group. Ranks that share a GPU, or have none, use gloo alone.
    """
    global _local_rank
    check_range("num_local_ranks", num_local_ranks, 1, MAX_RANKS)
    check_range("local_rank", local_rank, 0, num_local_ranks - 1)
    if (num_nodes := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise NotImplementedError(
            f"WORLD_SIZE is {num_nodes}, which here counts nodes, and megamoe runs on one; unset it"
        )
    device = device_of(local_rank, resolve_device(None).type)
    has_own_gpu = device.type == "cuda" and num_local_ranks <= torch.cuda.device_count()
    if not has_own_gpu:
        os.environ[symmetric.SHARED_GPU_VARIABLE] = "1"
        torch.set_num_threads(max(1, torch.get_num_threads() // num_local_ranks))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # This machine's name need not resolve.
    backend = "cpu:gloo,cuda:nccl" if has_own_gpu else "gloo"
    dist.init_process_group(backend, f"tcp://{master_address()}", world_size=num_local_ranks, rank=local_rank)
    if device.type == "cuda":
        torch.set_default_device("cuda")
    _local_rank = local_rank
    assert dist.group.WORLD is not None
    return local_rank, num_local_ranks, dist.group.WORLD


def dist_print(s: str = "", once_in_node: bool = False) -> None:
    """Every rank must call, since it ends in a barrier."""
    if not once_in_node or _local_rank == 0:
        print(s, flush=True)
    groups.gather(dist.group.WORLD, None)


def uneven_all_gather(tensor: torch.Tensor, dim: int = 0, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Every rank's tensor, joined along `dim`, in which their sizes may differ."""
    parts = groups.gather(group or dist.group.WORLD, tensor.detach().to("cpu", copy=True), tensor.device)
    return torch.cat(parts, dim).to(tensor.device)
