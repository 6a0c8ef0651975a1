"""Fused equals unfused, and both match the reference, over shapes and routings."""

import megamoe
import pytest
import torch
from layers import CLAMP, Layer, assert_same_bits
from megamoe import testing
from megamoe.transports.config import BufferConfig


@pytest.mark.parametrize(
    ("tokens", "experts", "topk", "hidden", "intermediate"),
    [
        ([0], 4, 2, 128, 128),
        ([1], 4, 2, 128, 128),
        ([37], 1, 1, 384, 640),
        ([300, 41], 4, 2, 256, 128),
        ([9, 0, 30], 6, 3, 1408, 384),
        ([5, 17, 0, 64, 1, 33, 8, 2], 16, 4, 256, 256),
        ([40, 3], 64, 32, 128, 128),
        ([20, 11], 2048, 8, 128, 128),
        ([30], 2048, 8, 128, 128),
        ([1100, 700], 8, 8, 128, 128),
        ([3], 2, 2, 16384, 128),
        ([3], 2, 2, 128, 16384),
    ],
)
def test_shapes(device, tokens, experts, topk, hidden, intermediate):
    layer = Layer(device, experts, topk, hidden, intermediate)
    with layer.ranks(len(tokens), max(tokens)) as ranks:
        layer.check(ranks, [layer.inputs(count, masked_ratio=0.1) for count in tokens], sample=32)


def test_64_ranks():
    layer = Layer(torch.device("cpu"), experts=128, topk=4, hidden=128)
    with layer.ranks(64, 3) as ranks:
        layer.check(ranks, [layer.inputs(rank % 4) for rank in range(64)])


@pytest.mark.parametrize("paired", [False, True], ids=["single", "paired"])
def test_every_tile_width(device, paired):
    # Many narrow tiles make the schedule pair weight blocks; 384 leaves one block over.
    counts = [1, 8, 9, *range(17, 257, 16), 256, 257, 513] + [40] * (24 if paired else 0)
    layer = Layer(device, experts=len(counts), topk=1, hidden=384, intermediate=1152 if device.type == "cuda" else 128)
    inputs = layer.inputs(sum(counts))
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    with layer.ranks(1, sum(counts), num_sms=3) as ranks:
        layer.check(ranks, [inputs._replace(topk_idx=ids[:, None].to(device))])


@pytest.mark.parametrize("num_sms", [5, 8, 9, 12, 17])
@pytest.mark.parametrize("hidden", [640, 1280, 2048])
def test_a_few_waves_of_narrow_tiles(device, num_sms, hidden):
    # 18 items of GEMM 1, so that workers get unequal shares of memory. Each H takes another of the narrow main loops.
    counts = torch.tensor([1, 9, 20])
    layer = Layer(device, experts=3, topk=1, hidden=hidden, intermediate=384)
    inputs = layer.inputs(30)._replace(topk_idx=torch.arange(3).repeat_interleave(counts)[:, None].to(device))
    with layer.ranks(1, 30, num_sms=num_sms) as ranks:
        layer.check(ranks, [inputs])


@pytest.mark.parametrize("ring_rows", [256, 768, 3072])
@pytest.mark.parametrize("num_sms", [1, 5])
def test_hot_rank_wraps_the_ring(device, ring_rows, num_sms):
    layer = Layer(device, experts=16, topk=4, hidden=128)
    inputs = [layer.inputs(count) for count in (600, 587, 600, 3)]
    hot = [part._replace(topk_idx=part.topk_idx % 4) for part in inputs]
    with layer.ranks(4, 600, ring_rows=ring_rows, num_sms=num_sms) as ranks:
        layer.check(ranks, hot)
        layer.check(ranks, inputs)


@pytest.mark.parametrize(
    "options", [{"activation_clamp": None}, {"activation_clamp": 3.0}, {"fast_math": False}], ids=str
)
def test_activation_options(device, options):
    layer = Layer(device)
    with layer.ranks(1, 64) as ranks:
        layer.check(ranks, [layer.inputs(64)], **options)


def test_gates_in_the_hundreds(device):
    layer = Layer(device)
    inputs = layer.inputs(32)
    with layer.ranks(1, 32) as ranks:
        layer.check(ranks, [inputs._replace(x=inputs.x * 128)], activation_clamp=None)


@pytest.mark.parametrize("x_sf_format", ["ue8m0", "fp32"])
def test_call_from_the_buffers_own_inputs(device, x_sf_format):
    layer = Layer(device)
    inputs = layer.inputs(21, masked_ratio=0.2)
    quantized = inputs._replace(x=megamoe.quantize_fp8(inputs.x, x_sf_format))
    y = torch.full_like(inputs.x, torch.nan)
    statistics = torch.zeros(8, dtype=torch.int32, device=device)
    with layer.buffer(32, x_sf_format=x_sf_format) as buffer:
        buffer.topk_idx.fill_(1)  # Rows past len(y) must be ignored.
        testing.fill_buffer(buffer, *quantized)
        from_bf16 = layer.call(inputs, buffer)  # This must leave the buffer's inputs alone.
        megamoe.fp8_fp4_mega_moe(
            y, layer.l1, layer.l2, buffer, activation_clamp=CLAMP, cumulative_local_expert_recv_stats=statistics
        )
        assert_same_bits(y, layer.call(quantized, buffer, megamoe.unfused.moe))
    assert statistics.sum() == (inputs.topk_idx >= 0).sum()
    assert testing.relative_error(y, layer.reference(quantized)) <= 6e-2
    if x_sf_format == "ue8m0":
        assert_same_bits(y, from_bf16)


def test_routing_weights_of_another_dtype(device):
    layer = Layer(device)
    inputs = layer.inputs(10)
    rounded = inputs.topk_weights.bfloat16()
    with layer.buffer(10) as buffer:
        expected = layer.call(inputs._replace(topk_weights=rounded.float()), buffer)
        for function in (megamoe.moe, megamoe.unfused.moe):
            assert_same_bits(layer.call(inputs._replace(topk_weights=rounded), buffer, function), expected)


def test_output_may_overwrite_the_input(device):
    layer = Layer(device)
    inputs = layer.inputs(50)
    with layer.buffer(50) as buffer:
        expected = layer.call(inputs, buffer)
        assert_same_bits(layer.call(inputs, buffer, out=inputs.x), expected)


@pytest.mark.parametrize(("capacity", "limit"), [(128, 64 << 20), (8192, 1 << 30)])
def test_memory_for_v4_pro_on_8_ranks(capacity, limit):
    layout = BufferConfig(8, 384, capacity, 6, 7168, 3072, "ue8m0", None).layout()
    assert layout.symmetric_bytes + layout.scratch_bytes <= limit
