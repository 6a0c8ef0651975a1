"""Which back end serves a device."""

import functools
import os

import torch

from megamoe import _native

DeviceLike = torch.device | str | int | None

HAS_KERNELS = hasattr(_native, "cuda_backend")

_CPU_WORKERS = 4
_MAX_CPU_WORKERS = 256


@functools.cache
def why_unsupported(device: torch.device) -> str | None:
    """The reason that megamoe cannot run on a device, with its remedy, or None if it can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return "megamoe runs on Hopper GPUs and on the CPU; use a 'cuda' or 'cpu' device"
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU; use device='cpu', or check the driver and that PyTorch is a CUDA build"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there are only {torch.cuda.device_count()} GPUs; use one of them"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return (
            f"the {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and the kernels "
            "need 9.0; use a Hopper GPU (H100, H200, H800, H20) or device='cpu'"
        )
    if not HAS_KERNELS:
        return "megamoe was built without nvcc; reinstall it with nvcc on PATH, or use device='cpu'"
    return None


def require_supported(name: str, device: torch.device) -> None:
    if reason := why_unsupported(device):
        raise ValueError(f"{name} is {device}, but {reason}")


def resolve_device(device: DeviceLike) -> torch.device:
    """A supported device with its index; None means the current GPU, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if resolved.type == "cuda" and resolved.index is None and torch.cuda.is_available():
        resolved = torch.device("cuda", torch.cuda.current_device())
    require_supported("device", resolved)
    return torch.device("cpu") if resolved.type == "cpu" else resolved


@functools.cache
def _count_sms(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def resolve_num_sms(num_sms: int | None, device: torch.device, ranks_sharing: int = 1) -> int:
    """Blocks on a GPU; on the CPU, the workers that stand for them."""
    on_gpu = device.type == "cuda"
    most = _count_sms(device) // ranks_sharing if on_gpu else _MAX_CPU_WORKERS
    if num_sms is None:
        return most if on_gpu else max(1, min(_CPU_WORKERS, (os.cpu_count() or 1) // ranks_sharing))
    if not isinstance(num_sms, int) or not 1 <= num_sms <= most:
        raise ValueError(f"num_sms is {num_sms!r}; use an integer from 1 to {most} on {device}, or None")
    return num_sms


def backend_for(device: torch.device) -> _native.Backend:
    """The back end that runs on the device's current stream."""
    if device.type == "cpu":
        return _native.cpu_backend()
    # What torch.compile's kernels use; building a Stream object would add several microseconds to a call.
    return _cuda_backend(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.lru_cache(maxsize=256)
def _cuda_backend(device: int, stream: int) -> _native.Backend:
    return _native.cuda_backend(device, stream)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
