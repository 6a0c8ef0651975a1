"""The choice of a transport, and NVSHMEM."""

import os
from unittest import mock

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits
from megamoe.transports import nvshmem, topology
from megamoe.transports.topology import Place
from processes import exit_codes

A, B = Place("a", "1", "gpu0"), Place("b", "2", "gpu1")
RACK = [place._replace(fabric="rack") for place in (A, B)]


@pytest.mark.parametrize(
    ("places", "transport", "reason"),
    [
        ([A], "symmetric", "one rank"),
        ([A, A._replace(gpu="gpu1", without_access=("gpu7",))], "symmetric", "all 2 ranks are on a"),
        (
            [A, A._replace(gpu="gpu1", without_access=("gpu0",))],
            "collective",
            "rank 1 has no peer access to that of rank 0",
        ),
        ([A, A, B], "collective", "rank 2 on another machine, b"),
        ([A, B._replace(host="a")], "collective", "rank 1 on another machine, a"),
        (RACK, "nvshmem", "one NVLink domain"),
        ([RACK[0], B._replace(fabric="other")], "collective", "no NVLink domain"),
        ([RACK[0], RACK[1]._replace(nvshmem_problem="it is missing")], "collective", "on rank 1 it is missing"),
    ],
)
def test_what_auto_picks(places, transport, reason):
    choice = topology.pick(places)
    assert choice.transport == transport and reason in choice.reason


def choices(rank, device):
    layer, group = Layer(device), dist.group.WORLD
    inputs = layer.inputs(5)
    with layer.buffer(5, group) as buffer:
        assert buffer.transport == "symmetric" and "all 2 ranks are on" in buffer.transport_reason
    with mock.patch("socket.gethostname", return_value=f"node{rank}"):
        with layer.buffer(5, group, timeout_s=60) as buffer:
            assert buffer.transport == "collective" and "rank 0 is on node0 and rank 1" in buffer.transport_reason
            assert_same_bits(layer.call(inputs, buffer), layer.expected(inputs))
        if device.type == "cpu" or nvshmem.why_no_relay():
            with pytest.raises(
                RuntimeError, match=r"(CPU ranks share memory|cannot be loaded).*(collective|pip install)"
            ):
                layer.buffer(5, group, transport="nvshmem")
    with pytest.raises(ValueError, match=r"transport is '.*' here but '.*' on rank"):
        layer.buffer(5, group, transport=("auto", "collective")[rank])
    for options in ({"transport": "rdma"}, {"decode_tokens": 0}, {"chunk_tokens": 1.5}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
            layer.buffer(5, group, **options)


@pytest.mark.slow
def test_every_rank_makes_the_same_choice(device, tmp_path):
    assert exit_codes(choices, 2, tmp_path, device) == [0, 0]


def missing_library(rank):
    """Rank 0 stands for one that has it."""
    os.environ[nvshmem.LIBRARY_VARIABLE] = "/nowhere/libnvshmem_host.so.3"
    with (
        mock.patch.object(nvshmem, "_own_pe", return_value=None) if rank == 0 else mock.patch.dict({}),
        pytest.raises(RuntimeError, match=r"NVSHMEM cannot be loaded .*nowhere.*pip install nvidia-nvshmem-cu"),
    ):
        nvshmem._start(dist.group.WORLD, torch.device("cpu"))


@pytest.mark.slow
def test_a_missing_nvshmem_raises_on_every_rank(tmp_path):
    assert exit_codes(missing_library, 2, tmp_path) == [0, 0]


def start_as_an_engine(rank):
    """With the PEs in the other order."""
    unique_id = [nvshmem._make_id() if rank == 1 else None]
    dist.broadcast_object_list(unique_id, 1)
    torch.zeros(1, device="cuda")
    nvshmem._join(unique_id[0], 1 - rank, 2)
    return nvshmem._library().nvshmem_align(256, 3 << 20)


def on_nvshmem(rank, device, engine_first):
    group, layer, library = dist.group.WORLD, Layer(device), nvshmem._library()
    engines_memory = start_as_an_engine(rank) if engine_first else None
    inputs = [layer.inputs(tokens, masked_ratio=0.1) for tokens in (90, 7)][rank]
    with layer.buffer(90, group, timeout_s=30) as default:
        expected = layer.call(inputs, default)

    addresses = set()
    for round_index in range(3):
        with layer.buffer(90, group, timeout_s=30, transport="nvshmem") as buffer:
            addresses.add(buffer.buffer.data_ptr())
            assert buffer.transport == "nvshmem" and library.nvshmem_ptr(buffer.buffer.data_ptr(), rank)
            if engine_first and round_index == 1:
                library.nvshmem_free(engines_memory)
                library.nvshmemx_hostlib_finalize()
            for path in (megamoe.moe, megamoe.unfused.moe):
                assert_same_bits(layer.call(inputs, buffer, path), expected)
            buffer.check()
    assert len(addresses) == 1 + engine_first  # A destroyed buffer's memory is used again.

    with pytest.raises(RuntimeError, match="pass a group of exactly those processes, not these 1"):
        layer.buffer(4, transport="nvshmem")
    find = library.nvshmem_ptr
    with (
        mock.patch.object(library, "nvshmem_ptr", lambda at, pe: find(at, pe) if rank == 0 else None),
        pytest.raises(RuntimeError, match="rank 1 cannot map the memory of rank 0"),
    ):
        layer.buffer(4, group, transport="nvshmem")


@pytest.mark.gpu
@pytest.mark.parametrize("engine_first", [False, True])
def test_nvshmem_in_two_processes(gpu, tmp_path, engine_first):
    if reason := nvshmem.why_missing():
        pytest.skip(reason)
    assert exit_codes(on_nvshmem, 2, tmp_path, gpu, engine_first, limit_s=70) == [0, 0]
