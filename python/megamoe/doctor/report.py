"""What the doctor says of a machine, as plain values and as text."""

import platform
import re
import socket
import subprocess
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

import megamoe
from megamoe import _native
from megamoe._runtime.devices import HAS_KERNELS, compiled_backends
from megamoe.transports import nvshmem

Report = dict[str, Any]

_TOOL_TIMEOUT_S = 30


def _version_from(pattern: str, *command: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        found = re.search(pattern, subprocess.check_output(command, text=True, timeout=_TOOL_TIMEOUT_S))
        return found and found[1]
    return None


def describe_machine() -> Report:
    gpus = range(torch.cuda.device_count())
    has_nccl = bool(gpus) and dist.is_nccl_available()
    return {
        "host": socket.gethostname(),
        "versions": {
            "megamoe": megamoe.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "driver": _version_from(r"([\d.]+)", "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
            "nvcc": _version_from(r", V([\d.]+)", "nvcc", "--version"),
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
            "nvshmem": None if nvshmem.why_missing() else nvshmem.version(),
        },
        "backends": compiled_backends(),
        "built_with_nvcc": _native.NVCC_VERSION if HAS_KERNELS else None,
        "gpus": [
            {
                "name": gpu.name,
                "architecture": f"sm_{gpu.major}{gpu.minor}",
                "sms": gpu.multi_processor_count,
                "memory_gib": round(gpu.total_memory / 2**30),
            }
            for gpu in map(torch.cuda.get_device_properties, gpus)
        ],
        "peer_access": [[own == peer or torch.cuda.can_device_access_peer(own, peer) for peer in gpus] for own in gpus],
    }


def _machine_lines(machine: Report) -> list[str]:
    versions = (f"{name} {version or 'not found'}" for name, version in machine["versions"].items())
    backends = (f"{name} ({', '.join(built)})" if built else name for name, built in machine["backends"].items())
    build = f"with nvcc {machine['built_with_nvcc']}" if machine["built_with_nvcc"] else "without nvcc"
    lines = [
        machine["host"],
        f"  Versions: {', '.join(versions)}",
        f"  Back ends: {', '.join(backends)}; built {build}",
    ]
    for index, (gpu, access) in enumerate(zip(machine["gpus"], machine["peer_access"], strict=True)):
        peers = ", ".join(str(peer) for peer, reaches in enumerate(access) if reaches and peer != index)
        lines.append(
            f"  GPU {index}: {gpu['name']}, {gpu['architecture']}, {gpu['sms']} SMs, {gpu['memory_gib']} GiB, "
            f"peer access to {peers or 'no other'}"
        )
    return lines if machine["gpus"] else [*lines, "  GPUs: none that PyTorch sees, and so no peer access"]


def as_text(report: Report) -> str:
    lines = [line for machine in report["machines"] for line in _machine_lines(machine)]
    lines += [
        f"Rank {each['rank']}: {each['host']}, {each['device']}, back end {each['backend']}" for each in report["ranks"]
    ]
    if transport := report["transport"]:
        lines.append(f"Transport: auto picks {transport['auto']}, because {transport['reason']}.")
        if transport["tested"] != transport["auto"]:
            lines.append(f"Testing {transport['tested']}, as asked.")
    for check in report["checks"]:
        lines.append(f"{'ok' if check['passed'] else 'FAILED':7}{check['name']}")
        for failure in check["failures"]:
            ranks = ", ".join(map(str, failure["ranks"]))
            lines += [f"       Rank {ranks}: {failure['problem']}", f"       Fix: {failure['fix']}"]
    if times := report["times_us"]:
        both = " and ".join(f"{us:.0f} us on {name}" for name, us in times.items())
        caveat = "" if report["machines"][1:] else ", which says little on one machine"
        lines.append(f"A decoding call takes {both}: {min(times, key=times.get)} is faster{caveat}.")
    lines += [f"Not checked: {gap}." for gap in report["not_checked"]]
    passed = "The checks that could run passed." if report["not_checked"] else "Everything passed."
    return "\n".join([*lines, passed if report["passed"] else "Something FAILED."])
