"""The checks that make a set-up succeed on every rank or raise on every rank."""

import secrets
from dataclasses import asdict

import torch
import torch.distributed as dist

from megamoe import _native, _version, symmetric
from megamoe._config import BufferConfig, check_timeout
from megamoe._devices import DeviceLike, backend_for, resolve_device, synchronize

_ONE_NODE = "put the group's ranks on one node, on GPUs with peer access, or use transport='collective'"


def refuse_capture(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a buffer cannot be created during CUDA graph capture; create it before the capture begins")


def check_set_up(config: BufferConfig, device: DeviceLike, timeout_s: float) -> torch.device:
    config.validate()
    check_timeout(timeout_s)
    resolved = resolve_device(device)
    refuse_capture(resolved)
    return resolved


def compare_with_peers(group: dist.ProcessGroup | None, config: BufferConfig, device: torch.device) -> None:
    # Plain values, which any release can read. The version comes first, as it would explain any other difference.
    own = {"the version of megamoe": _version.__version__, **asdict(config), "the kind of device": device.type}
    for peer, theirs in enumerate(symmetric.gather(group, own, device)):
        for name, here in own.items():
            if here != theirs.get(name):
                raise ValueError(
                    f"{name} is {here!r} here but {theirs.get(name)!r} on rank {peer}; use the same on every rank"
                )


def check_addresses(rank: int, memory: symmetric.SymmetricMemory) -> None:
    if 0 in memory.addresses:
        raise RuntimeError(f"rank {rank} cannot map the memory of rank {memory.addresses.index(0)}; {_ONE_NODE}")


class Greeter:
    """Proves that a rank's calls can write and read each peer's memory. No step waits on the device for a peer."""

    def __init__(self, rank: int, native: _native.Rank, config: BufferConfig, memory: torch.Tensor) -> None:
        self.rank, self.native = rank, native
        first = config.layout().nonces
        self.received = memory[first : first + 8 * config.num_ranks].view(torch.int64)

    def handshake(self) -> int:
        """Leaves a random nonce, plus the peer's rank, with each peer, and returns the nonce."""
        nonce = secrets.randbits(62)
        echoes = torch.zeros_like(self.received)
        backend_for(echoes.device).handshake(self.native, nonce, echoes.data_ptr())
        for peer, echo in enumerate(echoes.tolist()):
            if echo != nonce + peer:
                raise RuntimeError(f"rank {self.rank} cannot read the memory of rank {peer}; {_ONE_NODE}")
        return nonce

    def verify(self, nonces: list[int]) -> None:
        """Once every rank has greeted."""
        for peer, received in enumerate(self.received.tolist()):
            if received != nonces[peer] + self.rank:
                raise RuntimeError(f"what rank {peer} writes for rank {self.rank} does not arrive; {_ONE_NODE}")
        self.received.zero_()
        synchronize(self.received.device)
