"""Starts the ranks, runs the rounds, and reports."""

import mmap
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import megamoe
from megamoe._runtime import groups
from megamoe._runtime.processes import device_of, meet, spawn_ranks
from megamoe.soak.options import Options
from megamoe.soak.pool import Pool
from megamoe.soak.rounds import CALLS_PER_ROUND, Soaker
from megamoe.testing import ROUNDED_REFERENCE_LIMIT
from megamoe.transports import symmetric

MOST_GROWTH_MIB = 32
_PROGRESS_INTERVAL_S = 10.0


def run(options: Options) -> int:
    """Returns the exit status."""
    ranks = options.config.num_ranks
    place = "a process each" if options.in_processes else "at once in one process"
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(
        f"Soaking {ranks} ranks, {place}, on {hardware}: {options.num_calls:,} calls of up to "
        f"{options.config.num_max_tokens_per_rank} tokens, H {options.config.hidden}, "
        f"I {options.config.intermediate_hidden}, {options.weights} experts, seed {options.seed}",
        flush=True,
    )
    if not options.in_processes:
        return _reporting_errors(partial(_soak_local_ranks, options))
    if options.device == "cuda" and ranks > torch.cuda.device_count():
        os.environ[symmetric.SHARED_GPU_VARIABLE] = "1"
    return spawn_ranks("megamoe soak", partial(_run_rank, options), ranks)


def _run_rank(options: Options, rank: int, meeting_point: str) -> int:
    return _reporting_errors(partial(_soak_one_rank, options, rank, meeting_point))


def _reporting_errors(soak: Callable[[], int]) -> int:
    try:
        return soak()
    except RuntimeError as error:  # A failed call, too little memory, or a peer that is gone.
        print(f"megamoe soak: {error}", file=sys.stderr)
        return 1


def _buffer_arguments(options: Options, device: torch.device) -> dict[str, Any]:
    left_out = ("num_ranks", "transport", "decode_tokens", "chunk_tokens", "ranks_per_node")
    sizes = {name: value for name, value in asdict(options.config).items() if name not in left_out}
    return {**sizes, "device": device, "timeout_s": options.timeout_s}


def _soak_local_ranks(options: Options) -> int:
    device = device_of(0, options.device)
    pool = Pool(options.config, device, options.seed, options.weights)
    with megamoe.LocalRanks(options.config.num_ranks, **_buffer_arguments(options, device)) as ranks:
        soakers = [Soaker(pool, buffer, options.seed) for buffer in ranks.buffers]
        return _run_rounds(options, None, soakers, lambda: ranks.run(lambda buffer: soakers[buffer.rank].make_calls()))


def _soak_one_rank(options: Options, rank: int, meeting_point: str) -> int:
    device = device_of(rank, options.device)
    with meet(meeting_point, rank, options.config.num_ranks) as group:
        pool = Pool(options.config, device, options.seed, options.weights)
        with megamoe.get_symm_buffer_for_mega_moe(group, **_buffer_arguments(options, device)) as buffer:
            soaker = Soaker(pool, buffer, options.seed)

            def make_calls() -> None:
                soaker.make_calls()
                buffer.check()

            status = _run_rounds(options, group, [soaker], make_calls)
            groups.gather(group, None)  # The launcher ends every rank as soon as one exits with a failure.
            return status


def _run_rounds(
    options: Options, group: dist.ProcessGroup | None, soakers: list[Soaker], make_calls: Callable[[], object]
) -> int:
    """Returns the exit status, which is the same on every rank."""

    def say(text: str) -> None:
        if soakers[0].buffer.rank == 0:
            print(text, flush=True)

    error = max(groups.gather(group, soakers[0].pool.error_against_reference()))
    if not error <= ROUNDED_REFERENCE_LIMIT:
        say(f"FAILED: the expected outputs are {error:.2e} from the reference, over {ROUNDED_REFERENCE_LIMIT:.0e}")
        return 1

    device, began = soakers[0].buffer.device, time.monotonic()
    spoke_at, settled = began, _memory_mib(device)
    for first in range(0, options.num_calls, CALLS_PER_ROUND):
        numbers = range(first, min(first + CALLS_PER_ROUND, options.num_calls))
        for soaker in soakers:
            soaker.prepare(numbers)
        make_calls()
        found = groups.gather(group, [soaker.find_mismatch() for soaker in soakers])
        if mismatches := [mismatch for of_process in found for mismatch in of_process if mismatch]:
            say("\n".join(f"MISMATCH {mismatch}" for mismatch in mismatches))
            return 1
        if first <= options.num_calls // 10:  # Caches fill up until then.
            settled = _memory_mib(device)
        if time.monotonic() - spoke_at >= _PROGRESS_INTERVAL_S:
            say(f"{numbers.stop:,} calls checked ...")
            spoke_at = time.monotonic()

    growth = groups.gather(group, {kind: size - settled[kind] for kind, size in _memory_mib(device).items()})
    worst = {kind: max(of_process[kind] for of_process in growth) for kind in settled}
    say(f"{options.num_calls:,} calls on each rank in {time.monotonic() - began:.0f} s: no mismatch and no timeout.")
    say("Growth in memory after the first tenth: " + ", ".join(f"{worst[kind]:.1f} MiB {kind}" for kind in worst) + ".")
    if max(worst.values()) > MOST_GROWTH_MIB:
        say(f"FAILED: memory grew by more than {MOST_GROWTH_MIB} MiB")
        return 1
    return 0


def _memory_mib(device: torch.device) -> dict[str, float]:
    sizes = {"on the host": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    if device.type == "cuda":
        sizes["on the GPU"] = torch.cuda.memory_allocated(device)
    return {kind: size / 2**20 for kind, size in sizes.items()}
