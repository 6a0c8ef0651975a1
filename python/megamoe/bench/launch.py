"""Starts the ranks: spawned, one of several started by hand, or under torchrun."""

import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, spawn

from megamoe.bench import report
from megamoe.bench.options import Options
from megamoe.bench.rank import RankRun
from megamoe.buffer import CallFailedError
from megamoe.symmetric import SHARED_GPU_VARIABLE

_DEFAULT_PORT = "8361"
_SET_UP_TIMEOUT = timedelta(minutes=10)


def run(options: Options) -> int:
    """Returns the exit status."""
    if options.device == "cuda" and options.shares_device:
        os.environ[SHARED_GPU_VARIABLE] = "1"
    if options.under_torchrun:
        return _run_rank(int(os.environ["RANK"]), options, "env://")
    if options.num_processes == 1:
        return _run_rank(0, options, None)

    # Every rank is on this machine, whose name need not resolve.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if options.local_rank_idx is not None:
        address, port = os.environ.get("MASTER_ADDR", "127.0.0.1"), os.environ.get("MASTER_PORT", _DEFAULT_PORT)
        report.say(
            options, f"rank {options.local_rank_idx} of {options.num_processes}: meeting the others at {address}:{port}"
        )
        return _run_rank(options.local_rank_idx, options, f"tcp://{address}:{port}")

    with tempfile.TemporaryDirectory(prefix="megamoe-") as folder:
        try:
            spawn(_spawned, (options, f"file://{folder}/store"), options.num_processes, daemon=True)
        except ProcessExitedException as error:
            if error.signal_name:
                print(f"megamoe bench: rank {error.error_index} was ended by {error.signal_name}", file=sys.stderr)
            return 1
    return 0


def _spawned(rank: int, options: Options, meeting_point: str) -> None:
    sys.exit(_run_rank(rank, options, meeting_point))


def _run_rank(rank: int, options: Options, meeting_point: str | None) -> int:
    if options.device == "cuda":
        device = torch.device("cuda", rank % options.num_gpus)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if meeting_point is not None:
        torch.set_num_threads(max(1, torch.get_num_threads() // options.num_processes))
        # The group carries only set-up and reports, and gloo, unlike NCCL, lets ranks share a GPU.
        dist.init_process_group("gloo", meeting_point, _SET_UP_TIMEOUT, options.num_processes, rank)
    try:
        return RankRun(options, dist.group.WORLD if meeting_point else None, device).run()
    except CallFailedError as error:
        print(f"megamoe bench: {error}", file=sys.stderr)
    except torch.OutOfMemoryError as error:
        print(
            f"megamoe bench: rank {rank}: {error}\nLower --num-max-tokens-per-rank or --num-experts.", file=sys.stderr
        )
    finally:
        if meeting_point is not None:
            dist.destroy_process_group()
    return 1
