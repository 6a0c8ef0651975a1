"""Checks the two things about the fused kernels' machine code that their speed rests on, and that ptxas can undo.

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


Code = list[tuple[int, str]]  # each instruction's offset and opcode


def read_fused_kernels() -> dict[str, Code]:
    path = f"{os.environ['PATH']}:{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
    command = ["cuobjdump", "-sass", _native.__file__]
    listing = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True)
    kernels = {}
    for name, mangled in (("plain", "Lb0E"), ("biased", "Lb1E")):
        pattern = rf"\S*mega_moe_kernelI{mangled}\S*NoRecorder"
        (kernel,) = (part for part in listing.stdout.split("Function : ") if re.match(pattern, part))
        instructions = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?([\w.]+)", kernel)
        kernels[name] = [(int(at, 16), opcode) for at, opcode in instructions]
    return kernels


def check(name: str, code: Code) -> bool:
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
    verdict = "; ".join(problems) or f"the reporter lies {reporter} bytes into it, and its main loops are converged"
    print(f"The {name} kernel: {verdict}.")
    return not problems


def main() -> int:
    passed = [check(name, code) for name, code in read_fused_kernels().items()]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
