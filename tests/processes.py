"""Ranks as separate processes."""

import faulthandler
import gc
import os
import socket
import time

import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  Before any group exists, for the reason in megamoe/_runtime/processes.py.
import torch.multiprocessing as mp
from megamoe.transports.symmetric import SHARED_GPU_VARIABLE


def _main(rank, function, num_ranks, store, arguments):
    faulthandler.enable()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", SHARED_GPU_VARIABLE: "1"}
    # NCCL takes several ranks on one GPU if they seem to be on different hosts, and then uses sockets.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo", "NVSHMEM_REMOTE_TRANSPORT": "none"}
    dist.init_process_group("gloo", f"file://{store}", world_size=num_ranks, rank=rank)
    function(rank, *arguments)
    dist.destroy_process_group()
    gc.collect()  # Or a cycle through DDP keeps the group's threads, which can abort Python as it ends.


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def exit_codes(function, num_ranks, folder, *arguments, limit_s=200):
    """Runs function(rank, *arguments) on each rank of a gloo group. Unlike spawn, it lets the others outlive one."""
    context = mp.get_context("spawn")
    ranks = [
        context.Process(target=_main, args=(rank, function, num_ranks, folder / "store", arguments), daemon=True)
        for rank in range(num_ranks)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + limit_s
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    return [process.exitcode for process in ranks]
