"""Which back end serves a device."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import check_choice, check_range, plain_integer
from megamoe._runtime.tracing import refuse_recording

DeviceLike = torch.device | str | int | None

HAS_KERNELS = hasattr(_native, "cuda_backend")

BACKENDS = ("auto", "wgmma", "portable")
BACKEND_VARIABLE = "MEGAMOE_BACKEND"
SHARED_MEMORY_VARIABLE = "MEGAMOE_SHARED_MEMORY_KIB"

_HOPPER = (9, 0)
_LEAST_KIB, _MOST_KIB = 99, 227  # what a block may have on sm_120, and on sm_90 and sm_100
_CPU_WORKERS = 4
_MAX_CPU_WORKERS = 256


class _Choice(NamedTuple):
    backend: str
    shared_memory_kib: int


_forced: _Choice | None = None


def compiled_backends() -> dict[str, list[str]]:
    """The architectures that each back end was built for."""
    if not HAS_KERNELS:
        return {"cpu": []}
    return {"cpu": [], "wgmma": ["sm_90a"], "portable": [f"sm_{each}" for each in _native.PORTABLE_ARCHITECTURES]}


@functools.cache
def why_unsupported(device: torch.device) -> str | None:
    """The reason that megamoe cannot run on a device, with its remedy, or None if it can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return "megamoe runs on Hopper and Blackwell GPUs and on the CPU; use a 'cuda' or 'cpu' device"
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU; use device='cpu', or check the driver and that PyTorch is a CUDA build"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there are only {torch.cuda.device_count()} GPUs; use one of them"
    major, minor = torch.cuda.get_device_capability(device)
    gpu = f"the {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}"
    if major not in (9, 10, 12):
        return f"{gpu}, and the kernels need 9.0, 10.x or 12.x; use a Hopper or Blackwell GPU, or device='cpu'"
    if not HAS_KERNELS:
        return "megamoe was built without nvcc; reinstall it with nvcc on PATH, or use device='cpu'"
    if 10 * major not in _native.PORTABLE_ARCHITECTURES:
        return f"{gpu}, which megamoe was not built for; reinstall it with {10 * major} in MEGAMOE_ARCHITECTURES"
    return None


def require_supported(name: str, device: torch.device) -> None:
    if reason := why_unsupported(device):
        raise ValueError(f"{name} is {device}, but {reason}")


def resolve_device(device: DeviceLike) -> torch.device:
    """A supported device with its index; None means the current GPU, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    index = plain_integer(device)
    resolved = torch.device("cuda", index) if isinstance(index, int) else torch.device(device)
    if resolved.type == "cuda" and resolved.index is None and torch.cuda.is_available():
        resolved = torch.device("cuda", torch.cuda.current_device())
    require_supported("device", resolved)
    return torch.device("cpu") if resolved.type == "cpu" else resolved


@functools.cache
def count_sms(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def resolve_num_sms(num_sms: int | None, device: torch.device, ranks_sharing: int = 1) -> int:
    """Blocks on a GPU; on the CPU, the workers that stand for them."""
    on_gpu = device.type == "cuda"
    most = count_sms(device) // ranks_sharing if on_gpu else _MAX_CPU_WORKERS
    if num_sms is None:
        return most if on_gpu else max(1, min(_CPU_WORKERS, (os.cpu_count() or 1) // ranks_sharing))
    number = plain_integer(num_sms)
    if not isinstance(number, int) or not 1 <= number <= most:
        raise ValueError(f"num_sms is {num_sms!r}; use an integer from 1 to {most} on {device}, or None")
    return number


def _checked_choice(backend: str, kib: object, backend_name: str, kib_name: str) -> _Choice:
    check_choice(backend_name, backend, BACKENDS)
    if kib is None:
        return _Choice(backend, _MOST_KIB)
    limit = check_range(kib_name, kib, _LEAST_KIB, _MOST_KIB)
    if backend != "portable":
        raise ValueError(f"{kib_name} is {kib}, which only the portable back end takes; set {backend_name} to that")
    return _Choice(backend, limit)


@functools.cache
def _default_choice() -> _Choice:
    text = os.environ.get(SHARED_MEMORY_VARIABLE) or None
    kib = int(text) if text and text.isdecimal() else text
    return _checked_choice(os.environ.get(BACKEND_VARIABLE) or "auto", kib, BACKEND_VARIABLE, SHARED_MEMORY_VARIABLE)


@contextmanager
def use_backend(backend: str, *, shared_memory_kib: int | None = None) -> Iterator[None]:
    """Within this block, every thread's GPU calls run on "wgmma" or "portable". It overrides MEGAMOE_BACKEND.

    `shared_memory_kib` limits the portable one as a smaller GPU would: sm_120 has 99.
    """
    global _forced
    before, _forced = _forced, _checked_choice(backend, shared_memory_kib, "backend", "shared_memory_kib")
    try:
        yield
    finally:
        _forced = before


def backend_name(device: torch.device) -> str:
    """What the device's calls run on now: "cpu", "wgmma" or "portable"."""
    if device.type == "cpu":
        return "cpu"
    wanted, is_hopper = (_forced or _default_choice()).backend, torch.cuda.get_device_capability(device) == _HOPPER
    if wanted == "wgmma" and not is_hopper:
        raise ValueError(f"the back end is 'wgmma', but {device} is no Hopper GPU; use 'portable' or 'auto'")
    return "wgmma" if is_hopper and wanted != "portable" else "portable"


def backend_for(device: torch.device) -> _native.Backend:
    """The back end that runs on the device's current stream."""
    refuse_recording()
    if device.type == "cpu":
        return _native.cpu_backend()
    # What torch.compile's kernels use; building a Stream object would add several microseconds to a call.
    return _cuda_backend(device.index, torch._C._cuda_getCurrentRawStream(device.index), _forced)


@functools.lru_cache(maxsize=256)
def _cuda_backend(device: int, stream: int, forced: _Choice | None) -> _native.Backend:
    is_portable = backend_name(torch.device("cuda", device)) == "portable"
    return _native.cuda_backend(device, stream, is_portable, 1024 * (forced or _default_choice()).shared_memory_kib)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
