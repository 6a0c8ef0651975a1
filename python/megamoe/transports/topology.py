"""Where the ranks are, and which transport suits that."""

import ctypes
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from megamoe._runtime import groups
from megamoe.transports import nvshmem

_FABRIC_IS_UP = 3  # NVML_GPU_FABRIC_STATE_COMPLETED


class Place(NamedTuple):
    host: str
    machine: str  # tells apart hosts of one name, and on the CPU, processes that cannot see each other
    gpu: str | None = None
    without_access: tuple[str, ...] = ()  # the GPUs that this process sees, but its own cannot address
    fabric: str | None = None  # an NVLink domain that spans machines
    nvshmem_problem: str | None = None

    @staticmethod
    def here(device: torch.device) -> "Place":
        machine = ""
        with suppress(OSError):
            machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            machine += os.readlink("/proc/self/ns/pid") if device.type == "cpu" else ""
        if device.type == "cpu":
            return Place(socket.gethostname(), machine)
        others = (index for index in range(torch.cuda.device_count()) if index != device.index)
        closed = tuple(_uuid(index) for index in others if not torch.cuda.can_device_access_peer(device, index))
        gpu = _uuid(device.index)
        return Place(socket.gethostname(), machine, gpu, closed, _fabric(gpu), nvshmem.why_missing())


class Choice(NamedTuple):
    transport: str
    reason: str
    ranks_per_node: int | None = None  # if a relay is to join the nodes


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def _fabric(gpu: str) -> str | None:
    try:
        import pynvml
    except ImportError:
        return None
    with suppress(pynvml.NVMLError, AttributeError):  # An older driver or package knows no fabric.
        pynvml.nvmlInit()
        info = pynvml.c_nvmlGpuFabricInfo_t()
        pynvml.nvmlDeviceGetGpuFabricInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu}"), ctypes.byref(info))
        cluster = bytes(info)[:16]  # Versions of the package differ in the type of this field.
        if info.state == _FABRIC_IS_UP and any(cluster):
            return f"{uuid.UUID(bytes=cluster)}/{info.cliqueId}"
    return None


def survey(group: dist.ProcessGroup | None, device: torch.device) -> list[Place]:
    """Every rank's place. Every rank must call."""
    return groups.gather(group, groups.on_every_rank(group, lambda: Place.here(device), device), device)


def _first_apart(places: Sequence[Place]) -> int | None:
    return next((rank for rank, place in enumerate(places) if place[:2] != places[0][:2]), None)


def why_unmappable(places: Sequence[Place]) -> str | None:
    """What keeps these ranks from addressing each other's memory, as far as it can be seen without trying."""
    for rank, place in enumerate(places):
        for peer, other in enumerate(places):
            if other.gpu in place.without_access:
                return f"the GPU of rank {rank} has no peer access to that of rank {peer}"
    apart = _first_apart(places)
    if apart is None or (places[0].fabric and all(place.fabric == places[0].fabric for place in places)):
        return None
    hosts = f"rank 0 is on {places[0].host} and rank {apart} on another machine, {places[apart].host}"
    return hosts + (", and no NVLink domain is seen to hold all ranks" if places[0].gpu else "")


def pick(places: Sequence[Place]) -> Choice:
    """It reads nothing but `places`, so every rank picks the same."""
    if len(places) == 1:
        return Choice("symmetric", "there is one rank")
    if reason := why_unmappable(places):
        return Choice("collective", reason)
    if _first_apart(places) is None:
        access = ", and no GPU lacks peer access to another" if places[0].gpu else ""
        return Choice("symmetric", f"all {len(places)} ranks are on {places[0].host}{access}")
    spans = "the ranks span machines within one NVLink domain"
    for rank, place in enumerate(places):
        if place.nvshmem_problem:
            return Choice("collective", f"{spans}, but on rank {rank} {place.nvshmem_problem}")
    return Choice("nvshmem", spans)


def count_per_node(places: Sequence[Place]) -> int:
    """How many ranks in a row can address each other. Raises unless that is the same for all."""
    nodes = [list(run) for _, run in groupby(places, lambda place: place.fabric or place[:2])]
    if reason := next(filter(None, map(why_unmappable, nodes)), None):
        raise RuntimeError(f"transport is 'nvshmem', but within a node, {reason}; use transport='collective'")
    if len(sizes := {len(node) for node in nodes}) > 1:
        raise RuntimeError(
            f"transport is 'nvshmem', but the ranks lie on their nodes in runs of {[len(node) for node in nodes]}; "
            "give each node equally many in a row, or use transport='collective'"
        )
    return sizes.pop()


def choose(
    wanted: str, group: dist.ProcessGroup | None, device: torch.device, ranks_per_node: int | None = None
) -> Choice:
    """Every rank must call, with the same wishes. If they cannot be met, every rank raises."""
    num_ranks = group.size() if group else 1
    pretends = ranks_per_node not in (None, num_ranks)
    if wanted == "auto" and pretends:
        return Choice("collective", f"ranks_per_node={ranks_per_node} puts the {num_ranks} ranks on several nodes")
    if wanted == "auto":
        return pick(survey(group, device)) if num_ranks > 1 else pick([Place("", "")])
    if wanted != "nvshmem":
        return Choice(wanted, "it was asked for")
    if not pretends:
        places = survey(group, device)
        ranks_per_node = count_per_node(places) if why_unmappable(places) else num_ranks
    if ranks_per_node == num_ranks:
        nvshmem.require_gpu("transport", device)
        return Choice(wanted, "it was asked for")
    link = ", over a stand-in for NVSHMEM" if device.type == "cpu" else ""
    return Choice(wanted, f"it was asked for, with {ranks_per_node} ranks a node{link}", ranks_per_node)


def group_for_buffer(
    group: dist.ProcessGroup | None, device: torch.device, transport: str, ranks_per_node: int | None = None
) -> dist.ProcessGroup | None:
    """A new NCCL group where the collective transport can use one, else `group` itself. Every rank must call."""
    if group is None or device.type == "cpu" or transport not in ("auto", "collective"):
        return group
    places = survey(group, device)
    is_collective = choose(transport, group, device, ranks_per_node).transport == "collective"
    if not is_collective or len({place.gpu for place in places}) < len(places):
        return group
    nccl_group: dist.ProcessGroup = dist.new_group(backend="nccl")
    return nccl_group
