"""Ranks as separate processes, over PyTorch's symmetric memory or the CPU's shared memory."""

import os

import megamoe
import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from layers import Layer, assert_same_bits, slice_inputs
from megamoe.symmetric import SHARED_GPU_VARIABLE

NUM_RANKS = 3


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


def rank_main(rank, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", world_size=NUM_RANKS, rank=rank)
    layer, world = Layer(device, experts=12), dist.group.WORLD

    with pytest.raises(ValueError, match=r"num_max_tokens_per_rank is \d here but \d on rank"):
        layer.buffer(8 if rank == 1 else 9, world)
    with pytest.raises((ValueError, RuntimeError), match="num_max_tokens_per_rank is 99999999"):
        layer.buffer(99_999_999 if rank == 2 else 8, world)
    if device.type == "cuda":
        os.environ.pop(SHARED_GPU_VARIABLE, None)
        with pytest.raises(ValueError, match="3 ranks are on 1 GPUs"):
            layer.buffer(8, world)
        os.environ[SHARED_GPU_VARIABLE] = "1"

    same_bits_as_one_rank(layer, world)
    same_bits_as_one_rank(layer, world)  # PyTorch hands back the first buffer's memory, dirty.
    pair = dist.new_group([1, 2])
    if rank > 0:
        same_bits_as_one_rank(layer, pair)
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_in_processes(device, tmp_path):
    mp.spawn(rank_main, (device, tmp_path / "store"), NUM_RANKS)
