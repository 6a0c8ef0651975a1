"""The doctor's flags."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch

from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import why_unsupported
from megamoe._runtime.processes import pick_ranks
from megamoe.transports.config import TRANSPORTS, check_timeout


@dataclass(frozen=True)
class Options:
    device: str
    gpu_problem: str | None  # why GPUs that are there, or were asked for, cannot be used
    num_processes: int
    transport: str
    timeout_s: float
    json: bool
    ranks_per_node: int | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], help="default: the GPUs if there are any, else the CPU")
    add("--num-processes", type=int, help="ranks (default: those that torchrun started, one a GPU, or 2 on the CPU)")
    add("--transport", choices=TRANSPORTS, default="auto", help="the one to test (default: auto)")
    add("--ranks-per-node", type=int, help="treats each so many ranks as a node (default: the real nodes)")
    add("--timeout-s", type=float, default=60.0, help="the limit on each wait for a peer (default: 60)")
    add("--json", action="store_true", help="print the report as JSON")


def resolve(arguments: argparse.Namespace) -> Options:
    """A GPU that cannot be used is a finding and not a bad flag, so the test then runs on the CPU."""
    check_timeout(arguments.timeout_s)
    expects_gpu = arguments.device == "cuda" or (arguments.device is None and _has_gpu())
    problem = why_unsupported(torch.device("cuda")) if expects_gpu else None
    device = "cuda" if expects_gpu and problem is None else "cpu"
    ranks = pick_ranks(arguments.num_processes, torch.cuda.device_count() if device == "cuda" else 0, [])
    if arguments.ranks_per_node is not None and ranks % check_range(
        "--ranks-per-node", arguments.ranks_per_node, 1, ranks
    ):
        raise ValueError(f"--ranks-per-node is {arguments.ranks_per_node}; use a divisor of the {ranks} ranks")
    return Options(
        device, problem, ranks, arguments.transport, arguments.timeout_s, arguments.json, arguments.ranks_per_node
    )


def _has_gpu() -> bool:
    """Also one that this PyTorch cannot drive."""
    return torch.cuda.is_available() or any(Path("/dev").glob("nvidia[0-9]*"))
