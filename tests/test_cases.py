"""Kinds of input that have broken other MoE kernels, each on both paths.

Unless a test says otherwise: 2 ranks, 8 experts, top-2, H = I = 512, and a capacity of 384. The kinds that end in an
error are in test_failures.py (over capacity, a late or dead peer), test_set_up.py (an unreachable peer, late set-up,
ranks that disagree) and test_errors.py (wrong weights).
"""

import random
import time

import megamoe
import pytest
import torch
from layers import CAPACITY, PATHS, Layer, assert_same_bits, case_layer, slice_inputs
from megamoe import testing


def routed(inputs, ids):
    """The same tokens with these ids, which are broadcast."""
    ids = torch.as_tensor(ids, device=inputs.x.device)
    return inputs._replace(topk_idx=ids.expand(inputs.topk_idx.shape).contiguous())


@pytest.fixture
def layer(device):
    return case_layer(device)


@pytest.fixture
def ranks(layer):
    with layer.ranks(2, CAPACITY) as ranks:
        yield ranks


def test_unused_slots(layer, ranks):
    layer.check(ranks, [layer.inputs(CAPACITY), layer.inputs(CAPACITY)], sample=16)  # Leaves a result in every slot.
    inputs = [routed(layer.inputs(3), [[-1, 3], [5, -1], [-1, -1]]) for _ in range(2)]
    for y in layer.check(ranks, inputs):
        assert y.any(1).tolist() == [True, True, False]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_other_markers(layer, ranks, dtype):
    limits = torch.iinfo(dtype)
    markers = [8, 9, -2, limits.min, limits.max] + ([2**32, 2**32 + 3, 3 - 2**32] if dtype == torch.int64 else [])
    ids = torch.tensor([[marker, 3] for marker in markers] + [[marker, marker] for marker in markers], dtype=dtype)
    unused = (ids != 3).to(layer.device)
    inputs = routed(layer.inputs(len(ids)), ids)
    inputs.topk_weights[unused] = torch.nan
    plain = routed(inputs, inputs.topk_idx.masked_fill(unused, -1))
    for y, expected in zip(layer.check(ranks, [inputs] * 2), layer.check(ranks, [plain] * 2), strict=True):
        assert_same_bits(y, expected)
        assert y.any(1).tolist() == [True] * len(markers) + [False] * len(markers)


def test_repeated_ids(device):
    layer = case_layer(device, experts=2, topk=8)
    inputs = [
        testing.Inputs(x, torch.zeros(CAPACITY, 8, dtype=torch.int64, device=device), torch.rand_like(x[:, :8].float()))
        for x in torch.randn(2, CAPACITY, layer.hidden, device=device, generator=layer.generator).bfloat16()
    ]
    with layer.ranks(2, CAPACITY) as ranks:
        layer.check(ranks, inputs, sample=32)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("padding", [torch.nan, torch.inf])
def test_nan_padding(layer, ranks, path, padding):
    padded = [layer.inputs(8), layer.inputs(8)]
    for part in padded:
        part.topk_idx[:4, 0] = 0  # So that good tokens share a tile with the padding.
        part.x[5:], part.topk_idx[5:] = padding, 0
    good = layer.check(ranks, [slice_inputs(part, slice(5)) for part in padded])
    for y, expected in zip(layer.run(ranks, padded, path), good, strict=True):
        assert_same_bits(y[:5], expected)
        assert not y[5:].isfinite().any()


def test_idle_rank(layer, ranks):
    for tokens in [(0, 17), (17, 0), (0, 0), (5, 5), (CAPACITY, 0), (1, CAPACITY)]:
        outputs = layer.check(ranks, [layer.inputs(count) for count in tokens], sample=32)
        assert [y.shape for y in outputs] == [(count, layer.hidden) for count in tokens]


@pytest.mark.parametrize("path", PATHS)
def test_nothing_received(layer, ranks, path):
    inputs = [layer.inputs(3), layer.inputs(2)]
    rounds = [[routed(part, part.topk_idx % 4 + first) for part in inputs] for first in (0, 4)]
    rounds.append([routed(part, -1) for part in inputs])
    expected = [layer.check(ranks, inputs) for inputs in rounds]
    chance = random.Random(0)
    for index in range(100):
        delays = [chance.choice([0, 0.003 * chance.random()]) for _ in inputs]

        def step(buffer, index=index, delays=delays):
            time.sleep(delays[buffer.rank])
            return layer.call(rounds[index % 3][buffer.rank], buffer, path)

        assert_same_bits(torch.cat(ranks.run(step)), torch.cat(expected[index % 3]))


def test_hot_rank(device):
    layer = case_layer(device, experts=16, topk=4)
    with layer.ranks(4, CAPACITY, ring_rows=256) as ranks:
        layer.check(ranks, [routed(layer.inputs(CAPACITY), [0, 1, 2, 3]) for _ in range(4)], sample=32)


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
def test_32_bit_offsets(gpu, path):
    layer = Layer(gpu, experts=8, topk=8, hidden=4096, intermediate=512)
    inputs = layer.inputs(66_000)  # The results take over 2^31 values and 2^32 bytes.
    with layer.ranks(1, 66_000) as ranks:
        (y,) = layer.run(ranks, [inputs], path)
        for rows in (slice(64), slice(-64, None)):
            assert_same_bits(y[rows], *layer.check(ranks, [slice_inputs(inputs, rows)]))


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_graph_replay(gpu, path, num_ranks):
    layer = case_layer(gpu)
    static = [layer.inputs(100) for _ in range(num_ranks)]
    with layer.ranks(num_ranks, CAPACITY) as ranks:
        graphs, outputs = layer.capture(ranks, static, path)
        for _ in range(12):
            for inputs in static:
                for target, source in zip(inputs, layer.inputs(100, masked_ratio=0.2), strict=True):
                    target.copy_(source)
            ranks.run(lambda buffer: graphs[buffer.rank].replay())
            for y, eager in zip(outputs, layer.check(ranks, static), strict=True):
                assert_same_bits(y, eager)


@pytest.mark.parametrize("path", PATHS)
def test_dirty_scratch(layer, ranks, path, monkeypatch):
    counts = torch.tensor([1, 63, 65, 129] * 2)
    ids = torch.arange(8).repeat_interleave(counts).view(2, -1).T
    inputs = [routed(layer.inputs(len(part)), part) for part in ids.chunk(2)]
    clean = layer.check(ranks, inputs)
    for buffer in ranks.buffers:
        testing.dirty_buffer(buffer)

    def dirty_empty(*sizes, empty=torch.empty, **keywords):
        tensor = empty(*sizes, **keywords)
        tensor.view(torch.uint8).fill_(0xFF)
        return tensor

    # The unfused path's scratch comes from PyTorch.
    monkeypatch.setattr(torch, "empty", dirty_empty)
    assert_same_bits(torch.cat(layer.run(ranks, inputs, path)), torch.cat(clean))


def test_dormant_expert(layer, ranks):
    layer.w1[0][0] = layer.w2[0][7] = 0
    layer.set_weights(layer.w1, layer.w2)
    inputs = layer.inputs(16)
    inputs.topk_idx[:6] = torch.tensor([[1, 5]] * 4 + [[0, 7], [0, 5]])
    inputs.x[0] = 0
    inputs.x[1] *= 1e-38
    inputs.topk_weights[2] = 0
    inputs.topk_weights[3] = 1e-9
    for y in layer.check(ranks, [inputs] * 2):
        assert y.isfinite().all()
        assert not y[[0, 2, 4]].any()
        for row in (3, 5):
            assert testing.relative_error(y[row], layer.reference(inputs)[row]) <= 0.1


@pytest.mark.parametrize("fast_math", [True, False])
def test_clamp(layer, ranks, fast_math):
    # Gates copy feature 0, ups feature 1, and the second GEMM copies the activations. 30 and 10 are exact in E4M3.
    w1 = torch.zeros(8, 2 * layer.intermediate, layer.hidden, device=layer.device)
    w1[:, : layer.intermediate, 0] = w1[:, layer.intermediate :, 1] = 1
    w2 = torch.eye(layer.hidden, device=layer.device).repeat(8, 1, 1)
    layer.set_weights(megamoe.quantize_mxfp4(w1), megamoe.quantize_mxfp4(w2))
    values = torch.tensor([-30.0, -10, 10, 30], device=layer.device)
    gate, up = torch.cartesian_prod(values, values).T
    inputs = routed(layer.inputs(16), [2, 6])
    inputs.x.zero_()
    inputs.x[:, 0], inputs.x[:, 1], inputs.topk_weights[:] = gate, up, 0.5
    for limit, (g, u) in ((10.0, (gate.clamp(max=10), up.clamp(-10, 10))), (None, (gate, up))):
        for y in layer.check(ranks, [inputs] * 2, activation_clamp=limit, fast_math=fast_math):
            # Relative, so that a gate of -30 cannot pass for one of -10.
            expected = (g * torch.sigmoid(g) * u)[:, None].expand_as(y)
            torch.testing.assert_close(y.float(), expected, rtol=2**-4, atol=0)


@pytest.mark.parametrize("path", PATHS)
def test_stale_data(device, path):
    on_gpu = device.type == "cuda"
    layer = case_layer(device) if on_gpu else Layer(device, hidden=128)
    tokens, batches = (1024, 20) if on_gpu else (160, 2)
    rounds = [[layer.inputs(tokens), layer.inputs(tokens)] for _ in range(2)]
    with layer.ranks(2, tokens) as ranks:
        expected = [layer.check(ranks, inputs, sample=32) for inputs in rounds]
        outputs = rounds[0][0].x.new_empty(2, 50, tokens, layer.hidden)

        def step(buffer):
            for index in range(50):
                layer.call(rounds[index % 2][buffer.rank], buffer, path, out=outputs[buffer.rank, index])

        for _ in range(batches):
            outputs.fill_(torch.nan)
            ranks.run(step)
            for rank in range(2):
                assert_same_bits(outputs[rank], torch.stack([expected[index % 2][rank] for index in range(50)]))


@pytest.mark.parametrize("path", PATHS)
def test_registers_in_flight(device, path):
    """Every sum is a small integer, so the result is exact, and one operand from the wrong K block changes it."""
    on_gpu = device.type == "cuda"
    counts = [1, 9, 24, 40, 100, 128, 200, 256] if on_gpu else [1, 9]
    layer = Layer(device, len(counts), topk=1, hidden=4096, intermediate=512 if on_gpu else 128)

    def integers(low, high, *shape):
        return torch.randint(low, high + 1, shape, device=device, generator=layer.generator).float()

    def sparse(count, *shape):
        """Rows of `count` small integers at random places."""
        places = torch.rand(shape, device=device, generator=layer.generator).topk(count).indices
        return torch.zeros(shape, device=device).scatter(2, places, integers(-2, 2, *places.shape))

    # Every gate is 32, where the sigmoid is 1 in FP32. Every up is at most 16, which E4M3 holds.
    gates = torch.zeros(layer.experts, layer.intermediate, layer.hidden, device=device)
    gates[..., 0] = 4
    ups, w2 = sparse(4, *gates.shape), sparse(4, layer.experts, layer.hidden, layer.intermediate)
    ups[..., 0] = 0
    layer.set_weights(megamoe.quantize_mxfp4(torch.cat([gates, ups], 1)), megamoe.quantize_mxfp4(w2))
    x = integers(-2, 2, sum(counts), layer.hidden)
    x[:, 0] = 8
    ids = torch.arange(layer.experts).repeat_interleave(torch.tensor(counts)).to(device)
    exact = torch.cat([part @ ups[e].T @ w2[e].T for e, part in enumerate(x.split(counts))]).bfloat16() + 0.0
    inputs = testing.Inputs(x.bfloat16(), ids[:, None], torch.full_like(x[:, :1], 1 / 32))
    halves = [slice_inputs(inputs, slice(rank, None, 2)) for rank in range(2)]
    with layer.ranks(2, CAPACITY) as ranks:
        for _ in range(500 if on_gpu else 3):
            for rank, y in enumerate(layer.run(ranks, halves, path, activation_clamp=None)):
                assert_same_bits(y, exact[rank::2])


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("free_sms", [1, 5])
def test_busy_sm(gpu, path, free_sms):
    """Another buffer's call, waiting for a peer that comes only afterwards, holds all the other SMs."""
    layer = case_layer(gpu)
    inputs, few = layer.inputs(CAPACITY), layer.inputs(1)
    with layer.ranks(1, CAPACITY, ring_rows=256) as ranks, layer.ranks(2, 1, timeout_s=20) as others:
        (expected,) = layer.check(ranks, [inputs])
        (buffer,), (holder, latecomer) = ranks.buffers, others.buffers
        holding, working = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(working):
            layer.call(inputs, buffer, path)  # Fills this stream's cache, since cudaMalloc may wait for the device.
        torch.cuda.synchronize()
        with layer.ranks(2, 1, timeout_s=20, num_sms=holder.num_sms - free_sms) as rest:
            outputs = [torch.empty_like(few.x) for _ in range(4)]
            streams = [holding, torch.cuda.Stream()]
            for stream, waiter, out in zip(streams, (holder, rest.buffers[0]), outputs, strict=False):
                with torch.cuda.stream(stream):
                    layer.call(few, waiter, out=out)
            time.sleep(0.05)
            with torch.cuda.stream(working):
                y = layer.call(inputs, buffer, path)
                working.synchronize()
                assert not any(stream.query() for stream in streams)
                layer.call(few, latecomer, out=outputs[2])
                layer.call(few, rest.buffers[1], out=outputs[3])
            for used in (buffer, *others.buffers, *rest.buffers):
                used.check()
    assert_same_bits(y, expected)


@pytest.mark.parametrize("path", PATHS)
def test_strided_input(layer, ranks, path):
    def strided(x, topk_idx, topk_weights):
        return testing.Inputs(x[::2], topk_idx[::2].repeat(1, 2)[:, :2], topk_weights[::2].T.contiguous().T)

    def misaligned(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    views = [strided(*layer.inputs(20)), strided(*layer.inputs(34))]
    dense = [testing.Inputs(*(tensor.contiguous() for tensor in part)) for part in views]
    shifted = [testing.Inputs(*map(misaligned, part)) for part in dense]
    quantized = [
        part._replace(x=tuple(t.repeat(1, 2)[:, : t.shape[1]] for t in megamoe.quantize_fp8(part.x))) for part in dense
    ]
    expected = torch.cat(layer.check(ranks, dense))
    for inputs in (views, shifted, quantized):
        # One rank first, since the first use of a copying kernel waits for the device.
        with layer.buffer(CAPACITY) as alone:
            assert_same_bits(torch.cat([layer.call(part, alone, path) for part in inputs]), expected)
        assert_same_bits(torch.cat(layer.run(ranks, inputs, path)), expected)


@pytest.mark.parametrize(("hidden", "intermediate"), [(2304, 768), (1408, 384), (8320, 128), (128, 2176)])
def test_odd_sizes(device, hidden, intermediate):
    layer = Layer(device, hidden=hidden, intermediate=intermediate)
    with layer.ranks(2, CAPACITY) as ranks:
        for tokens in [(1, 2), (CAPACITY, 77)] if device.type == "cuda" else [(21, 2)]:
            layer.check(ranks, [layer.inputs(count) for count in tokens], sample=32)


def test_wide_scales(layer, ranks):
    codes, exponents = layer.w1
    top = exponents.max()
    exponents[:] = top
    exponents[3, 5] = top - torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 15, 17, 19, 19], device=layer.device)
    codes[3, 5, -16:] = codes[4, 0, :16] = 0x88  # All-zero groups are exempt, whatever their scale.
    exponents[4, 0, 0] = 250
    with pytest.warns(UserWarning, match="l1_weights has 5 groups"):
        layer.set_weights(layer.w1, layer.w2)
    layer.check(ranks, [routed(layer.inputs(9), [3, 4])] * 2)
