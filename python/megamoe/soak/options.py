"""The soak's flags, and the defaults that suit this machine."""

import argparse
import os
from dataclasses import dataclass

import torch

from megamoe import _native
from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import require_supported, why_unsupported
from megamoe.formats.table import DEFAULT_ENCODING, ENCODINGS, widest_tokens
from megamoe.local import CONNECTIONS_VARIABLE, MOST_CONNECTIONS
from megamoe.transports.config import BufferConfig, check_timeout

_EXPERTS_PER_RANK = 4
_TOPK = 4


@dataclass(frozen=True)
class Options:
    device: str
    config: BufferConfig
    in_processes: bool
    num_calls: int
    seed: int
    timeout_s: float
    weights: str = DEFAULT_ENCODING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], help="default: the GPUs if megamoe can use them, else the CPU")
    ranks = parser.add_mutually_exclusive_group().add_argument
    ranks("--num-processes", type=int, help="ranks, a process each (default with several GPUs: one for each)")
    ranks("--num-local-ranks", type=int, help="ranks in this process, on one device (default: 8, or 2 on the CPU)")
    add("--num-calls", type=int, help="on each rank (default: 100,000, or 500 on the CPU)")
    add("--hidden", type=int, help="H (default: 2,048, or 128 on the CPU)")
    add("--intermediate-hidden", type=int, help="I (default: 256, or 128 on the CPU)")
    add("--num-max-tokens-per-rank", type=int, help="the most tokens in a call (default: 512, or 128 on the CPU)")
    add("--weights", choices=list(ENCODINGS), default=DEFAULT_ENCODING, help="their encoding (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the inputs, sizes and delays")
    add("--timeout-s", type=float, default=60.0, help="the limit on each wait for a peer (default: 60)")


def resolve(arguments: argparse.Namespace) -> Options:
    """Fills in the defaults. Raises ValueError on bad flags, before any rank starts."""
    os.environ.setdefault(CONNECTIONS_VARIABLE, str(MOST_CONNECTIONS))  # CUDA reads it when it starts.
    device = arguments.device or ("cpu" if why_unsupported(torch.device("cuda")) else "cuda")
    require_supported("--device", torch.device(device))
    on_gpu = device == "cuda"

    def given(name: str, gpu_default: int, cpu_default: int) -> int:
        value: int | None = getattr(arguments, name)
        return value if value is not None else gpu_default if on_gpu else cpu_default

    num_gpus = torch.cuda.device_count() if on_gpu else 0
    in_processes = arguments.num_processes is not None or (arguments.num_local_ranks is None and num_gpus > 1)
    if in_processes:
        ranks = given("num_processes", num_gpus, 2)
        check_range("--num-processes", ranks, 1, _native.MAX_RANKS)
    else:
        ranks = given("num_local_ranks", 8, 2)
        check_range("--num-local-ranks", ranks, 1, MOST_CONNECTIONS // 2 if on_gpu else _native.MAX_RANKS)
    config = BufferConfig(
        num_ranks=ranks,
        num_experts=_EXPERTS_PER_RANK * ranks,
        num_max_tokens_per_rank=given("num_max_tokens_per_rank", 512, 128),
        num_topk=_TOPK,
        hidden=given("hidden", 2048, 128),
        intermediate_hidden=given("intermediate_hidden", 256, 128),
        x_sf_format="ue8m0",
        # Small, so that the larger calls go round it.
        ring_rows=_native.MAX_TILE_ROWS * (6 if on_gpu else 1),
        token_dtype=widest_tokens(arguments.weights).dtype,
    )
    options = Options(
        device,
        config,
        in_processes,
        given("num_calls", 100_000, 500),
        arguments.seed,
        arguments.timeout_s,
        arguments.weights,
    )
    config.validate()
    check_timeout(options.timeout_s)
    check_range("--num-calls", options.num_calls, 1, 10**12)
    check_range("--seed", options.seed, 0, 2**31 - 1)
    return options
