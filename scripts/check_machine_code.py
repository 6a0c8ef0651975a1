"""Checks what the fused kernels need of their machine code, and ptxas can undo.

docs/architecture.md explains it. It needs cuobjdump and nvdisasm, from CUDA or from scripts/lint-requirements.txt.
"""

import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from typing import NamedTuple

from megamoe import _native

QUICK_BYTES = 64 << 10
LONGEST_MAIN_LOOP = 16 << 10  # A longer loop round a wgmma instruction is the one over tasks.

# As in csrc/core/features.h. Builds with the timeline are the general ones, and are not held to the rules.
FEATURES = {name: 1 << facts.id for name, facts in _native.ENCODINGS.items()} | {"biases": 1 << 16, "shared": 1 << 17}
TIMELINE = 1 << 18
TUNED = {
    "mxfp4",
    "block_fp8",
    "row_fp8",
    "mxfp8",
    "bf16",
    "int4",
    "nvfp4",
    "mxfp4_bf16",
    "mxfp8_bf16",
    "row_fp8_bf16",
    "biases",
    "shared",
}
PORTABLE_TARGETS = {"sm_90", "sm_100", "sm_120"}


class Instruction(NamedTuple):
    at: int
    opcode: str
    operands: str


Code = list[Instruction]


def read_fused_kernels() -> Iterator[tuple[str, str, int, Code]]:
    """Each one's architecture, main loop and features, and its code."""
    path = f"{os.environ['PATH']}:{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
    command = ["cuobjdump", "-sass", _native.__file__]
    listing = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True)
    for section in listing.stdout.split("code for ")[1:]:
        for kernel in section.split("Function : "):
            if name := re.match(r"\S*mega_moe_kernel\S*(sm90|portable)8MainLoopELj(\d+)E", kernel):
                instructions = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);", kernel)
                code = [Instruction(int(at, 16), opcode, operands) for at, opcode, operands in instructions]
                yield section.split()[0], name[1], int(name[2]), code


def main_loops(code: Code) -> set[range]:
    """The offsets of the innermost loop round each wgmma instruction."""
    branches = (range(int(each.operands.split()[-1], 16), each.at) for each in code if each.opcode.startswith("BRA"))
    loops = sorted((loop for loop in branches if 0 < len(loop) <= LONGEST_MAIN_LOOP), key=len)
    multiplies = (each.at for each in code if each.opcode.startswith(("QGMMA", "HGMMA")))
    return {loop for at in multiplies if (loop := next((loop for loop in loops if at in loop), None))}


def check_wgmma(name: str, code: Code) -> bool:
    def offsets(*prefixes: str) -> list[int]:
        return [at for at, opcode, _ in code if opcode.startswith(prefixes)]

    problems = []
    # The reporter's release is the first after the loader's last copy.
    last_load = max(offsets("UBLKCP"))
    reporter = min(at for at in offsets("RED") if at > last_load)
    if reporter >= QUICK_BYTES:
        problems.append(f"the reporter lies {reporter} bytes into the kernel, past the first {QUICK_BYTES}")
    if min(offsets("LDG", "STG", "ATOMG", "RED")) < min(offsets("ACQBULK")):
        problems.append("it touches global memory before it has waited for the last kernel")
    loops, reconvergences = main_loops(code), offsets("BSYNC", "WARPSYNC")
    if not loops:
        problems.append("no main loop was found")
    if divergent := [loop.start for loop in loops if any(at in loop for at in reconvergences)]:
        problems.append(f"{len(divergent)} main loops, from {min(divergent):#x} on, are not known to be converged")
    verdict = "; ".join(problems) or f"the reporter lies {reporter} bytes into it, and its main loops are converged"
    print(f"The {name} kernel: {verdict}.")
    return not problems


def check_portable(target: str, features: int, code: Code) -> bool:
    """The H100 can stand in for the other GPUs only if they have these in hardware too."""
    opcodes = {each.opcode for each in code}
    needed = ["HMMA.16816.F32", "UBLKCP", "LDSM", "STSM", "UTMALDG" if features & FEATURES["bf16"] else "F2FP.F16.E4M3"]
    missing = [prefix for prefix in needed if not any(opcode.startswith(prefix) for opcode in opcodes)]
    print(f"A portable kernel for {target}: {f'it lacks {missing}' if missing else 'it has the same instructions'}.")
    return not missing


def main() -> int:
    passed, unseen = [], TUNED | PORTABLE_TARGETS
    for target, main_loop, features, code in read_fused_kernels():
        if main_loop == "portable":
            passed.append(check_portable(target, features, code))
            unseen.discard(target)
        elif not features & TIMELINE:
            names = [name for name, bit in FEATURES.items() if features & bit]
            passed.append(check_wgmma(" + ".join(names), code))
            unseen.difference_update(names)
    if unseen:
        print(f"No kernel was found for {sorted(unseen)}.")
    return int(bool(unseen) or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
