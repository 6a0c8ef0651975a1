"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import megamoe
from megamoe._devices import HAS_KERNELS
from megamoe.bench import launch, options


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="megamoe", description=megamoe.__doc__)
    back_ends = "Hopper and CPU back ends" if HAS_KERNELS else "CPU back end only (built without nvcc)"
    parser.add_argument("--version", action="version", version=f"megamoe {megamoe.__version__}, {back_ends}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check the fused layer against the unfused one and the reference, then time both"
    bench = commands.add_parser("bench", help=summary, description=summary.capitalize() + ".")
    options.add_arguments(bench)
    arguments = parser.parse_args(argv)
    try:
        resolved = options.resolve(arguments)
    except ValueError as error:
        bench.exit(2, f"megamoe bench: error: {error}\n")
    try:
        return launch.run(resolved)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
