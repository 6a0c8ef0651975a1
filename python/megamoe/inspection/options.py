"""The flags of `megamoe inspect`."""

import argparse
from dataclasses import dataclass

from megamoe import _native
from megamoe._runtime.checks import check_range


@dataclass(frozen=True)
class Options:
    path: str
    revision: str | None
    ranks: int | None
    tokens: int
    json: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", help="a checkpoint, a folder with its configs alone, or an id on the Hugging Face Hub")
    add("--revision", help="of a Hub id")
    add("--ranks", type=int, help="that share the experts (default: 8, or the most below that which divide them)")
    add("--num-max-tokens-per-rank", type=int, default=2048, help="the buffer's capacity (default: 2048)")
    add("--json", action="store_true", help="print the report as JSON")


def resolve(arguments: argparse.Namespace) -> Options:
    if arguments.ranks is not None:
        check_range("--ranks", arguments.ranks, 1, _native.MAX_RANKS)
    check_range("--num-max-tokens-per-rank", arguments.num_max_tokens_per_rank, 1, _native.MAX_SLOTS)
    return Options(
        arguments.path, arguments.revision, arguments.ranks, arguments.num_max_tokens_per_rank, arguments.json
    )
