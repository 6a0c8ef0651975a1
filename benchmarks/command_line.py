"""The flags that the small benchmarks share."""

import argparse

from megamoe._runtime.devices import resolve_device


def parse_with_timing_flags(parser: argparse.ArgumentParser, tokens: list[int], repeats: int) -> argparse.Namespace:
    """`tokens` and `repeats` are defaults. The result's `device` is a torch.device."""
    parser.add_argument("--tokens", nargs="+", type=int, default=tokens, help="batch sizes")
    parser.add_argument("--repeats", type=int, default=repeats, help="calls that each median is of")
    parser.add_argument("--device", help="the current GPU if not given")
    options = parser.parse_args()
    if min(*options.tokens, options.repeats) < 1:
        parser.error(f"--tokens is {options.tokens} and --repeats is {options.repeats}; use positive integers")
    try:
        options.device = resolve_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    return options
