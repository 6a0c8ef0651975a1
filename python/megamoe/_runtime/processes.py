"""Ranks as processes, for the commands."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import cast

import torch
import torch.distributed as dist

# Its default arguments keep the default group of the moment when it is imported, which the profiler does late. That
# group's threads would then outlive the rank, and abort the process if one freed a tensor while Python was ending.
import torch.distributed.nn

from megamoe._native import MAX_RANKS
from megamoe._runtime.anonymous_file import anonymous_file
from megamoe._runtime.checks import check_range

_DEFAULT_PORT = "8361"
_SET_UP_TIMEOUT_S = 600
_PR_SET_PDEATHSIG = 1


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def ranks_here(num_ranks: int) -> int:
    """Those on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", num_ranks)) if under_torchrun() else num_ranks


def pick_ranks(wanted: int | None, num_gpus: int, notes: list[str]) -> int:
    """Resolves --num-processes, and adds to `notes` if it had to choose."""
    ranks = wanted
    if under_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if wanted not in (None, ranks):
            raise ValueError(f"--num-processes is {wanted} but torchrun started {ranks}; leave it out")
    elif ranks is None:
        ranks = num_gpus or 2
        notes.append("one rank for each GPU" if num_gpus else "2 ranks")
    check_range("--num-processes", ranks, 1, MAX_RANKS)
    return ranks


def spawn_ranks(command: str, run_rank: Callable[[int, str], int], num_ranks: int) -> int:
    """Calls run_rank(rank, meeting point) in a process for each rank, and returns the exit status.

    However this process or a rank ends, no process or file is left behind.
    """
    # Every rank is on this machine, whose name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with open(anonymous_file("megamoe-meeting"), "r+b") as file:
        arguments = (run_rank, f"file:///proc/{os.getpid()}/fd/{file.fileno()}", os.getpid())
        # Not PyTorch's launcher, which leaves a file behind for each rank that raises.
        context, ranks = multiprocessing.get_context("spawn"), []
        try:
            for rank in range(num_ranks):
                process = context.Process(target=_rank_process, args=(rank, *arguments), daemon=True)
                process.start()
                ranks.append(process)
            return _wait_for_all_or_a_failure(command, ranks)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()


def _wait_for_all_or_a_failure(command: str, ranks: Sequence[BaseProcess]) -> int:
    running = {process.sentinel: process for process in ranks}
    while running and not any(process.exitcode for process in ranks):
        for sentinel in wait(list(running)):
            running.pop(cast(int, sentinel)).join()
    # A rank that lost its peer may be the first that is seen to fail, so look at all of them for the cause.
    codes = [process.exitcode or 0 for process in ranks]
    names = {number.value: number.name for number in signal.Signals}
    for rank, code in enumerate(codes):
        if code < 0:
            print(f"{command}: rank {rank} was ended by {names.get(-code, f'signal {-code}')}", file=sys.stderr)
    return int(any(codes))


def _rank_process(rank: int, run_rank: Callable[[int, str], int], meeting_point: str, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher takes Ctrl-C, and ends the ranks.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have gone before that took effect.
    sys.exit(run_rank(rank, meeting_point) if os.getppid() == parent else 1)


def master_address() -> str:
    return f"{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', _DEFAULT_PORT)}"


def device_of(rank: int, device_type: str) -> torch.device:
    """Makes it the current one, too."""
    if device_type == "cpu":
        return torch.device("cpu")
    place = int(os.environ["LOCAL_RANK"]) if under_torchrun() else rank
    device = torch.device("cuda", place % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def meet(
    meeting_point: str | None, rank: int, num_ranks: int, limit_s: float = _SET_UP_TIMEOUT_S
) -> Iterator[dist.ProcessGroup | None]:
    if meeting_point is None:
        yield None
        return
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here(num_ranks)))
    # The group carries only set-up and reports, and gloo, unlike NCCL, lets ranks share a GPU.
    dist.init_process_group("gloo", meeting_point, timedelta(seconds=limit_s), num_ranks, rank)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
