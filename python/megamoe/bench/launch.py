"""Starts the ranks: spawned, one of several started by hand, or under torchrun."""

import os
import sys
from functools import partial

import torch

from megamoe._runtime.processes import device_of, master_address, meet, spawn_ranks
from megamoe.bench import report
from megamoe.bench.options import Options
from megamoe.bench.rank import RankRun
from megamoe.transports.symmetric import SHARED_GPU_VARIABLE


def run(options: Options) -> int:
    """Returns the exit status."""
    if options.device == "cuda" and options.shares_device:
        os.environ[SHARED_GPU_VARIABLE] = "1"
    if options.under_torchrun:
        return _run_rank(options, int(os.environ["RANK"]), "env://")
    if options.num_processes == 1:
        return _run_rank(options, 0, None)
    if options.local_rank_idx is None:
        return spawn_ranks("megamoe bench", partial(_run_rank, options), options.num_processes)

    # Every rank is on this machine, whose name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    address = master_address()
    report.say(options, f"rank {options.local_rank_idx} of {options.num_processes}: meeting the others at {address}")
    return _run_rank(options, options.local_rank_idx, f"tcp://{address}")


def _run_rank(options: Options, rank: int, meeting_point: str | None) -> int:
    device = device_of(rank, options.device)
    try:
        with meet(meeting_point, rank, options.num_processes) as group:
            return RankRun(options, group, device).run()
    except torch.OutOfMemoryError as error:
        print(
            f"megamoe bench: rank {rank}: {error}\nLower --num-max-tokens-per-rank or --num-experts.", file=sys.stderr
        )
    except (RuntimeError, ValueError, OSError) as error:  # Those of set-up, calls and files, which name their cause.
        print(f"megamoe bench: rank {rank}: {error}", file=sys.stderr)
    return 1
