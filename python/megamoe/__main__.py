"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import megamoe
from megamoe._runtime.devices import HAS_KERNELS
from megamoe.bench import launch as bench_launch
from megamoe.bench import options as bench_options
from megamoe.doctor import launch as doctor_launch
from megamoe.doctor import options as doctor_options
from megamoe.inspection import launch as inspect_launch
from megamoe.inspection import options as inspect_options
from megamoe.soak import launch as soak_launch
from megamoe.soak import options as soak_options

_COMMANDS = {
    "bench": (
        bench_options,
        bench_launch,
        "check the fused layer against the unfused one and the reference, then time both",
    ),
    "doctor": (doctor_options, doctor_launch, "describe the machine, and run a small bitwise test across its ranks"),
    "inspect": (
        inspect_options,
        inspect_launch,
        "say from a model's configs what its experts are, and how to run them",
    ),
    "soak": (soak_options, soak_launch, "make many calls under changing sizes, routing and delays, and check each"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="megamoe", description=megamoe.__doc__)
    back_ends = "Hopper, portable and CPU back ends" if HAS_KERNELS else "CPU back end only (built without nvcc)"
    parser.add_argument("--version", action="version", version=f"megamoe {megamoe.__version__}, {back_ends}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (options, _, summary) in _COMMANDS.items():
        options.add_arguments(commands.add_parser(name, help=summary, description=summary.capitalize() + "."))
    arguments = parser.parse_args(argv)
    options, launch, _ = _COMMANDS[arguments.command]
    try:
        resolved = options.resolve(arguments)
    except ValueError as error:
        parser.exit(2, f"megamoe {arguments.command}: error: {error}\n")
    try:
        return int(launch.run(resolved))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
