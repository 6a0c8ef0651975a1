"""Checks the two things about the fused kernel's machine code that its speed rests on, and that ptxas can undo.

docs/architecture.md explains both. It needs cuobjdump and nvdisasm, from CUDA or from scripts/lint-requirements.txt.
"""

import os
import re
import subprocess
import sys
import sysconfig
from itertools import pairwise

from megamoe import _native

QUICK_BYTES = 64 << 10
MOST_BYTES_WITHIN_A_LOOP = 80 * 16  # between two wgmma instructions


def read_fused_kernel() -> list[tuple[int, str]]:
    """Each instruction's offset and opcode."""
    path = f"{os.environ['PATH']}:{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
    command = ["cuobjdump", "-sass", _native.__file__]
    listing = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True)
    (kernel,) = (part for part in listing.stdout.split("Function : ") if re.match(r"\S*mega_moe\S*NoRecorder", part))
    return [(int(at, 16), opcode) for at, opcode in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?([\w.]+)", kernel)]


def main() -> int:
    code = read_fused_kernel()

    def offsets(*prefixes: str) -> list[int]:
        return [at for at, opcode in code if opcode.startswith(prefixes)]

    problems = []
    # The reporter's release is the first after the loader's last copy.
    last_load = max(offsets("UBLKCP"))
    reporter = min(at for at in offsets("RED") if at > last_load)
    if reporter >= QUICK_BYTES:
        problems.append(f"the reporter lies {reporter} bytes into the kernel, past the first {QUICK_BYTES}")
    reconvergences = offsets("BSYNC", "WARPSYNC")
    for first, second in pairwise(offsets("QGMMA")):
        if second - first < MOST_BYTES_WITHIN_A_LOOP and any(first < at < second for at in reconvergences):
            problems.append(f"the main loop at {first:#x} is not known to be converged")
    print(
        "\n".join(problems) or f"The reporter lies {reporter} bytes into the kernel, and its main loops are converged."
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
