"""A set-up works on every rank or raises on every rank, over PyTorch's symmetric memory or the CPU's shared memory."""

import os
import stat
from pathlib import Path
from unittest import mock

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits, slice_inputs
from megamoe.transports import symmetric
from megamoe.transports.symmetric import SHARED_GPU_VARIABLE
from processes import exit_codes

NUM_RANKS = 3
GOOD = {"num_experts": 12, "num_max_tokens_per_rank": 8, "num_topk": 2, "hidden": 256, "intermediate_hidden": 128}


def create(device, **changes):
    return megamoe.get_symm_buffer_for_mega_moe(dist.group.WORLD, **GOOD | changes, device=device)


def only_on(rank, patch):
    return patch if dist.get_rank() == rank else mock.patch.dict({})


def ranks_disagree(rank, device):
    others = {"hidden": 384, "num_max_tokens_per_rank": 9, "num_experts": 6, "num_topk": 1, "x_sf_format": "fp32"}
    for name, value in (others | {"intermediate_hidden": 256, "ring_rows": 512}).items():
        with pytest.raises(ValueError, match=rf"{name} is \S+ here but \S+ on rank {0 if rank == 1 else 1}"):
            create(device, **({name: value} if rank == 1 else {}))
    with (
        only_on(2, mock.patch("megamoe._version.__version__", "9.9")),
        pytest.raises(ValueError, match=r"the version of megamoe is .*'9\.9'"),
    ):
        create(device)


def one_rank_fails(rank, device):
    with pytest.raises((ValueError, RuntimeError), match="num_max_tokens_per_rank is 99999999"):
        create(device, num_max_tokens_per_rank=99_999_999 if rank == 2 else 8)
    on_gpus = "torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p"
    allocator = "os.ftruncate" if device.type == "cpu" else on_gpus
    for name in (allocator, "megamoe._native.Rank"):
        with (
            only_on(1, mock.patch(name, side_effect=RuntimeError("no room"))),
            pytest.raises(RuntimeError, match="no room" if rank == 1 else "set-up failed on rank 1: .*no room"),
        ):
            create(device)


def unreachable_peer(rank, device):
    elsewhere = torch.zeros(1 << 20, dtype=torch.uint8, device=device)
    for address, message in (
        (0, "rank 1 cannot map the memory of rank 2"),
        (elsewhere.data_ptr(), "what rank 1 writes for rank 2 does not arrive"),
    ):

        def allocate(*arguments, address=address, real=symmetric.allocate):
            memory = real(*arguments)
            memory.addresses[2] = address
            return memory

        with only_on(1, mock.patch.object(symmetric, "allocate", allocate)), pytest.raises(RuntimeError, match=message):
            create(device)


def refusals_on_gpus(rank, device):
    with mock.patch.dict(os.environ, {SHARED_GPU_VARIABLE: "0"}), pytest.raises(ValueError, match="3 ranks are on 1"):
        create(device)
    work = torch.zeros(1, device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if rank == 0 else mock.patch.dict({}):
        work += 1
        with pytest.raises(RuntimeError, match="create it before the capture"):
            create(device)


def shared_memory_is_private(device):
    def open_files():
        return [link for link in Path("/proc/self/fd").iterdir() if "memfd:megamoe" in os.path.realpath(link)]

    before = len(open_files())
    with create(device):
        assert {stat.S_IMODE(link.stat().st_mode) for link in open_files()} == {0o600}
    assert len(open_files()) <= before


def same_bits_as_one_rank(layer, group):
    inputs = layer.inputs(90, masked_ratio=0.1)
    with layer.buffer(90) as alone:
        expected = layer.call(inputs, alone)
    with layer.buffer(40, group, timeout_s=30) as buffer:
        for sizes in ((40, 7, 23), (0, 40, 1)):
            first = sum(sizes[: group.rank()])
            rows = slice(first, first + sizes[group.rank()])
            for function in (megamoe.moe, megamoe.unfused.moe):
                assert_same_bits(layer.call(slice_inputs(inputs, rows), buffer, function), expected[rows])
        buffer.check()


def set_ups(rank, device):
    ranks_disagree(rank, device)
    one_rank_fails(rank, device)
    unreachable_peer(rank, device)
    if device.type == "cuda":
        refusals_on_gpus(rank, device)
    else:
        shared_memory_is_private(device)

    layer = Layer(device, experts=12)
    same_bits_as_one_rank(layer, dist.group.WORLD)
    same_bits_as_one_rank(layer, dist.group.WORLD)  # PyTorch hands back the first buffer's memory, dirty.
    pair = dist.new_group([1, 2])
    if rank > 0:
        same_bits_as_one_rank(layer, pair)
    else:
        with pytest.raises(TypeError, match="process group that has this rank"):
            layer.buffer(8, pair)
    dist.barrier()


@pytest.mark.slow
def test_set_ups_in_processes(device, tmp_path):
    """One test, because starting the ranks takes longer than all the set-ups."""
    assert exit_codes(set_ups, NUM_RANKS, tmp_path, device) == [0] * NUM_RANKS


def capture_with_nccl(rank, device):
    group, layer = dist.new_group([0], backend="nccl"), Layer(device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer.l1[1].mul_(1)
        for used in (None, group):
            with pytest.raises(RuntimeError, match="create it before the capture"):
                layer.buffer(4, used)
    same_bits_as_one_rank(layer, group)


@pytest.mark.gpu
def test_late_set_up(gpu, tmp_path):
    assert exit_codes(capture_with_nccl, 1, tmp_path, gpu) == [0]
