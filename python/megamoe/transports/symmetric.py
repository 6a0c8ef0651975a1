"""The transport within one node: PyTorch's symmetric memory on GPUs, and shared files on the CPU."""

import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from megamoe._runtime.anonymous_file import anonymous_file
from megamoe._runtime.groups import gather, on_every_rank
from megamoe.transports import mapped
from megamoe.transports.local import allocate_in_process
from megamoe.transports.protocol import RankSetup, Transport
from megamoe.transports.workspace import SymmetricMemory

SHARED_GPU_VARIABLE = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"

# PyTorch tells GPUs apart by number, and each is number 0 where a process sees only its own. We compare UUIDs instead.
# Nothing here uses multicast, whose set-up fails on some fabrics.
_RENDEZVOUS_SETTINGS = {SHARED_GPU_VARIABLE: "1", "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}


def connect(setup: RankSetup) -> Transport:
    return mapped.connect(setup, allocate(setup.group, setup.config.layout().symmetric_bytes, setup.device))


def allocate(group: dist.ProcessGroup | None, num_bytes: int, device: torch.device) -> SymmetricMemory:
    if group is None or group.size() == 1:
        return allocate_in_process(1, num_bytes, device)[0]
    if device.type == "cuda":
        return _allocate_on_gpus(group, num_bytes, device)
    return _allocate_shared(group, num_bytes)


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
