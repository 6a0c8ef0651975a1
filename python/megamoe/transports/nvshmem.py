"""Symmetric memory from NVSHMEM's heap, through its host library, and the library that has the relay's kernel.

NVSHMEM has one set of PEs for a process, and all of them must allocate and free together. So it is started once and
never stopped, and a destroyed buffer's memory is freed at the next set-up, when every rank is known to be there.
"""

import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from megamoe import _native
from megamoe._runtime import groups
from megamoe.transports import mapped
from megamoe.transports.protocol import RankSetup, Transport
from megamoe.transports.workspace import SymmetricMemory

LIBRARY_VARIABLE = "MEGAMOE_NVSHMEM_LIBRARY"

_NAME = "libnvshmem_host.so.3"
_RELAY = Path(__file__).parents[1] / "_relay.so"
_WITH_UNIQUE_ID = 8
_IS_INITIALIZED = 2  # and any later status
_ALIGNMENT_BYTES = 512

_serials = itertools.count()
_released: dict[int, int] = {}  # addresses, by the order of their allocation


def _first_version(size: int) -> int:
    return 1 << 16 | size


class _UniqueId(ctypes.Structure):
    _fields_ = (("version", ctypes.c_int), ("contents", ctypes.c_ubyte * 124))


class _Attributes(ctypes.Structure):
    """nvshmemx_init_attr_v1, with the two structures inside it laid flat."""

    _fields_ = (
        ("version", ctypes.c_int64),
        ("mpi_communicator", ctypes.c_void_p),
        ("arguments_version", ctypes.c_int64),
        ("id_arguments_version", ctypes.c_int64),
        ("id_arguments", ctypes.c_ubyte * 16),
        ("unused", ctypes.c_ubyte * 96),
    )


def _find_library() -> str | None:
    # A copy that the process has loaded is the one that an engine may have started.
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    loaded = (path for path in mapped if Path(path).name.startswith(_NAME))
    wheels = (str(path) for folder in sys.path if (path := Path(folder, "nvidia/nvshmem/lib", _NAME)).exists())
    return os.environ.get(LIBRARY_VARIABLE) or next(itertools.chain(loaded, wheels), None)


def require_gpu(name: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"{name} is 'nvshmem' but device is {device}; use a GPU, or another transport")


def why_missing() -> str | None:
    return _why_unloadable(_library)


def why_no_relay() -> str | None:
    return _why_unloadable(relay_library)


def _why_unloadable(load: Callable[[], ctypes.CDLL]) -> str | None:
    try:
        load()
    except RuntimeError as error:
        return str(error)
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(_find_library() or _NAME)
        library.nvshmem_align.argtypes = ctypes.c_size_t, ctypes.c_size_t
        library.nvshmem_ptr.argtypes = ctypes.c_void_p, ctypes.c_int
        library.nvshmem_free.argtypes = (ctypes.c_void_p,)
        library.nvshmem_align.restype = library.nvshmem_ptr.restype = ctypes.c_void_p
        library.nvshmemx_hostlib_init_attr.argtypes = ctypes.c_uint, ctypes.POINTER(_Attributes)
    except (OSError, AttributeError) as error:
        wheel = f"nvidia-nvshmem-cu{(torch.version.cuda or '13').partition('.')[0]}"  # All have the same files.
        raise RuntimeError(
            f"NVSHMEM cannot be loaded ({error}); run pip install {wheel}, "
            f"or set {LIBRARY_VARIABLE} to the path of {_NAME}"
        ) from error
    return library


@functools.cache
def relay_library() -> ctypes.CDLL:
    _library()
    try:
        library = ctypes.CDLL(str(_RELAY))
    except OSError as error:
        raise RuntimeError(
            f"megamoe's relay between nodes cannot be loaded ({error}); reinstall megamoe with MEGAMOE_NVSHMEM_HOME "
            "set to the folder that has NVSHMEM's include and lib, or use transport='collective'"
        ) from error
    library.megamoe_relay_start.argtypes = (ctypes.POINTER(_Attributes),)
    library.megamoe_relay_launch.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p
    library.megamoe_relay_start.restype = library.megamoe_relay_launch.restype = ctypes.c_char_p
    return library


def launch_relay(call: _native.RelayCall, stream: torch.cuda.Stream) -> None:
    arguments = bytes(call)
    if problem := relay_library().megamoe_relay_launch(arguments, len(arguments), stream.cuda_stream):
        raise RuntimeError(f"megamoe could not launch its relay: {problem.decode()}; reinstall megamoe")


def version() -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    _library().nvshmemx_vendor_get_version_info(*map(ctypes.byref, parts))
    return ".".join(str(part.value) for part in parts)


def _check(status: int, action: str) -> None:
    if status:
        raise RuntimeError(f"NVSHMEM could not {action} (status {status}); NVSHMEM_DEBUG=INFO makes it say why")


def _make_id() -> bytes:
    unique_id = _UniqueId(_first_version(ctypes.sizeof(_UniqueId)))
    _check(_library().nvshmemx_get_uniqueid(ctypes.byref(unique_id)), "make a unique id")
    return bytes(unique_id)


def _join(id_bytes: bytes, rank: int, num_ranks: int, with_relay: bool = False) -> None:
    """Where NVSHMEM already runs, this only counts another user, so that the engine's finalize leaves it running."""
    unique_id = _UniqueId.from_buffer_copy(id_bytes)
    attributes = _Attributes(_first_version(144), None, _first_version(128), _first_version(24))
    arguments = rank, num_ranks, ctypes.byref(unique_id), ctypes.byref(attributes)
    _check(_library().nvshmemx_set_attr_uniqueid_args(*arguments), "take its unique id")
    _check(_library().nvshmemx_hostlib_init_attr(_WITH_UNIQUE_ID, attributes), "start")
    if with_relay and (problem := relay_library().megamoe_relay_start(attributes)):
        raise RuntimeError(
            f"megamoe could not start its relay: {problem.decode()}; build megamoe with the NVSHMEM that it runs with"
        )


def _own_pe() -> tuple[int, int] | None:
    """This process's PE and their number, if NVSHMEM has been started."""
    library = _library()
    return (
        (library.nvshmem_my_pe(), library.nvshmem_n_pes())
        if library.nvshmemx_init_status() >= _IS_INITIALIZED
        else None
    )


def _start(group: dist.ProcessGroup | None, device: torch.device, with_relay: bool = False) -> list[int]:
    """Returns each rank's PE."""
    rank, num_ranks = (group.rank(), group.size()) if group else (0, 1)
    states = groups.gather(group, groups.on_every_rank(group, _own_pe, device), device)
    if not any(states):
        own_id = groups.on_every_rank(group, lambda: _make_id() if rank == 0 else b"", device)
        unique_id, pes = groups.gather(group, own_id, device)[0], list(range(num_ranks))
    elif set(states) == {(pe, num_ranks) for pe in range(num_ranks)}:
        unique_id, pes = bytes(ctypes.sizeof(_UniqueId)), [state[0] for state in states if state]
    else:
        raise RuntimeError(
            f"NVSHMEM already runs, with {states} as each rank's (PE, number of PEs), and all its PEs must allocate "
            f"together; pass a group of exactly those processes, not these {num_ranks}, or use another transport"
        )
    groups.on_every_rank(group, lambda: _join(unique_id, rank, num_ranks, with_relay), device)
    return pes


def _free_released(group: dist.ProcessGroup | None, device: torch.device) -> None:
    for serial in sorted(set.intersection(*groups.gather(group, set(_released.copy()), device))):
        _library().nvshmem_free(_released.pop(serial))


class _Allocation:
    """Every tensor that views the memory keeps this alive."""

    def __init__(self, num_bytes: int) -> None:
        serial, self.address = next(_serials), _library().nvshmem_align(_ALIGNMENT_BYTES, num_bytes)
        if not self.address:
            raise RuntimeError(
                f"NVSHMEM's heap has no room for {num_bytes} bytes; "
                "raise NVSHMEM_SYMMETRIC_SIZE, or lower num_max_tokens_per_rank"
            )
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }
        weakref.finalize(self, _released.__setitem__, serial, self.address)


def connect(setup: RankSetup) -> Transport:
    return mapped.connect(setup, allocate(setup.group, setup.config.layout().symmetric_bytes, setup.device))


def allocate(
    group: dist.ProcessGroup | None, num_bytes: int, device: torch.device, with_relay: bool = False
) -> SymmetricMemory:
    with torch.cuda.device(device):
        pes = _start(group, device, with_relay)
        _free_released(group, device)

        def take() -> SymmetricMemory:
            allocation = _Allocation(num_bytes)
            local = torch.as_tensor(allocation).zero_()
            torch.cuda.synchronize(device)
            if local.device != device:
                raise ValueError(f"device is {device}, but NVSHMEM was started on {local.device}; use that one")
            addresses = [_library().nvshmem_ptr(allocation.address, pe) or 0 for pe in pes]
            return SymmetricMemory(local, addresses, pes=pes)

        memory = groups.on_every_rank(group, take, device)
        memory.all_map_all = all(groups.gather(group, all(memory.addresses), device))
        return memory
