"""Zeroed memory of one size on every rank, which every rank can address."""

import ctypes
import mmap
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

SHARED_GPU_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"

# PyTorch tells GPUs apart by number, and each is number 0 where a process sees only its own. We compare UUIDs instead.
# Nothing here uses multicast, whose set-up fails on some fabrics.
_RENDEZVOUS_SETTINGS = {SHARED_GPU_VARIABLE: "1", "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}
_MFD_CLOEXEC = 1


@dataclass
class SymmetricMemory:
    local: torch.Tensor
    addresses: list[int]  # of each rank's copy, in this process; 0 if it could not be mapped
    owner: object = None  # keeps the peers' copies mapped


def backend_of(group: dist.ProcessGroup, device_type: str) -> str | None:
    """What moves the group's tensors of that kind. `get_backend` cannot say, unless the group was given just one."""
    pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
    return dict(pairs).get(device_type)


def gather(group: dist.ProcessGroup | None, value: T, device: torch.device | None = None) -> list[T]:
    """Every rank's value, in rank order. It is also a barrier, on any process-group back end."""
    if group is None or group.size() == 1:
        return [value]
    values: list[Any] = [None] * group.size()
    on_device = torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()
    with on_device, torch.inference_mode(False):  # Gloo's threads cannot write tensors made in that mode.
        dist.all_gather_object(values, value, group=group)
    return values


def on_every_rank(
    group: dist.ProcessGroup | None,
    step: Callable[[], T],
    device: torch.device | None = None,
    step_name: str = "set-up",
) -> T:
    """Runs a step that ranks take together. If it fails on one rank it raises on all, so that none is left waiting."""
    try:
        result = step()
    except Exception as error:
        gather(group, f"{type(error).__name__}: {error}", device)
        raise
    reports: list[str | None] = gather(group, None, device)
    for rank, report in enumerate(reports):
        if report is not None:
            raise RuntimeError(f"{step_name} failed on rank {rank}: {report}")
    return result


def allocate(group: dist.ProcessGroup | None, num_bytes: int, device: torch.device) -> SymmetricMemory:
    if group is None or group.size() == 1:
        return allocate_in_process(1, num_bytes, device)[0]
    if device.type == "cuda":
        return _allocate_on_gpus(group, num_bytes, device)
    return _allocate_shared(group, num_bytes)


def allocate_in_process(num_ranks: int, num_bytes: int, device: torch.device) -> list[SymmetricMemory]:
    copies = [torch.zeros(num_bytes, dtype=torch.uint8, device=device) for _ in range(num_ranks)]
    return [SymmetricMemory(copy, [peer.data_ptr() for peer in copies], copies) for copy in copies]


@contextmanager
def _our_settings() -> Iterator[None]:
    """PyTorch reads them at each use, so the process's other symmetric memory keeps the user's."""
    before = {name: os.environ[name] for name in _RENDEZVOUS_SETTINGS if name in os.environ}
    os.environ.update(_RENDEZVOUS_SETTINGS)
    try:
        yield
    finally:
        for name in _RENDEZVOUS_SETTINGS:
            del os.environ[name]
        os.environ.update(before)


def _allocate_on_gpus(group: dist.ProcessGroup, num_bytes: int, device: torch.device) -> SymmetricMemory:
    import torch.distributed._symmetric_memory as torch_symmetric

    gpus = gather(group, str(torch.cuda.get_device_properties(device).uuid), device)
    may_share = os.environ.get(SHARED_GPU_VARIABLE) == "1"

    def allocate_local() -> torch.Tensor:
        if len(set(gpus)) < len(gpus) and not may_share:
            raise ValueError(
                f"device is {device}, and {len(gpus)} ranks are on {len(set(gpus))} GPUs; give each rank its own "
                f"with torch.cuda.set_device, or set {SHARED_GPU_VARIABLE}=1 to share them for testing"
            )
        # Not `empty`, whose pool would hand the same block, set up without multicast, to other users.
        return torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p((num_bytes,), (1,), torch.uint8, device)

    with torch.cuda.device(device), _our_settings():
        local = on_every_rank(group, allocate_local, device)
        handle = on_every_rank(group, lambda: torch_symmetric.rendezvous(local, group), device)

    def find_peers() -> list[int]:
        bases = list(handle.buffer_ptrs)
        # The tensor may be dirty, and may lie inside a larger allocation, at the same offset on every rank.
        local.zero_()
        torch.cuda.synchronize(device)
        return [base and base + local.data_ptr() - bases[group.rank()] for base in bases]

    return SymmetricMemory(local, on_every_rank(group, find_peers, device), handle)


def anonymous_file(name: str) -> int:
    """The descriptor of a private file in memory, which leaves no name behind, however the process ends."""
    # Not os.memfd_create, which a Python that was built for old systems lacks, as conda-forge's is.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot create a file in memory: {os.strerror(ctypes.get_errno())}")
    os.fchmod(descriptor, 0o600)
    return descriptor


def _allocate_shared(group: dist.ProcessGroup, num_bytes: int) -> SymmetricMemory:
    with ExitStack() as files:

        def create() -> tuple[str, str]:
            descriptor = anonymous_file("megamoe")
            files.callback(os.close, descriptor)
            os.ftruncate(descriptor, num_bytes)
            return socket.gethostname(), f"/proc/{os.getpid()}/fd/{descriptor}"

        places = gather(group, on_every_rank(group, create))

        def attach(peer: int) -> torch.Tensor:
            host, path = places[peer]
            if host != socket.gethostname():
                raise RuntimeError(f"rank {peer} is on {host}; CPU ranks share memory, so use transport='collective'")
            with open(path, "r+b") as peer_file:
                return torch.frombuffer(mmap.mmap(peer_file.fileno(), num_bytes), dtype=torch.uint8)

        copies = on_every_rank(group, lambda: [attach(peer) for peer in range(len(places))])
    return SymmetricMemory(copies[group.rank()], [copy.data_ptr() for copy in copies], copies)
