"""A call that cannot finish ends in NaN and an error that names the cause."""

import os
import signal
import threading
import time
from contextlib import contextmanager, suppress

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import CAPACITY, PATHS, Layer, assert_same_bits, case_layer
from megamoe import CallFailedError, testing, unfused
from processes import exit_codes

# Longer than pytest's own limit, for waits that something other than the clock must end.
FOREVER_S = 1e6


def fails(layer, inputs, buffer, path, message):
    """The CPU's unfused path raises between its steps, and every other at the next check."""
    y = None
    with pytest.raises(CallFailedError, match=message):
        y = layer.call(inputs, buffer, path)
        buffer.check()
    assert y is None or y.isnan().all()
    with pytest.raises(CallFailedError, match=message):
        layer.call(inputs, buffer, path)


@contextmanager
def ctrl_c_soon():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("path", PATHS)
def test_a_missing_peer(device, path):
    layer = Layer(device, experts=6)
    inputs = layer.inputs(5)
    with layer.ranks(3, 5, timeout_s=0.2) as ranks:
        first, second, third = ranks.buffers
        waiting = r"waiting for the routing of rank 1: expected call 1 \((fused|dispatch)\), saw no call"
        fails(layer, inputs, first, path, rf"rank 0 ran out of time \(timeout_s=0.2\) {waiting}")
        # A late peer must not take what the failed rank left behind for a result.
        fails(layer, inputs, third, path, rf"rank 2 heard that rank 0 had given up, while {waiting}")
        fails(layer, inputs, second, path, "rank 1 heard that rank 0 had given up")
    with layer.ranks(3, 5) as ranks:
        layer.check(ranks, [inputs] * 3)


@pytest.mark.parametrize("path", PATHS)
def test_over_capacity(device, path):
    layer = case_layer(device)
    too_many = layer.inputs(CAPACITY + 1)
    out = torch.zeros_like(too_many.x)
    with layer.ranks(2, CAPACITY, timeout_s=0.2) as ranks:
        with pytest.raises(ValueError, match="x has 385 tokens but the buffer holds 384"):
            layer.call(too_many, ranks.buffers[0], path, out=out)
        assert not any(tensor.any() for tensor in (out, *(buffer.buffer for buffer in ranks.buffers)))
        fails(layer, layer.inputs(4), ranks.buffers[1], path, r"rank 1 ran out of time .* of rank 0")


def late_then_dead(rank, device):
    layer, paths = case_layer(device), (megamoe.moe, unfused.moe)
    inputs = layer.inputs(5)
    with layer.buffer(5) as alone:
        expected = layer.call(inputs, alone)
    late, dead = ([layer.buffer(CAPACITY, dist.group.WORLD, timeout_s=2) for _ in paths] for _ in range(2))

    for path, buffer in zip(paths, late, strict=True):
        time.sleep(1 if rank == 1 else 0)
        assert_same_bits(layer.call(inputs, buffer, path), expected)

    time.sleep(7 if rank == 1 else 0)  # Rank 0 spends 2 s of that on the first path.
    for path, buffer in zip(paths, late, strict=True):
        fails(
            layer, inputs, buffer, path, "rank 1 heard that rank 0" if rank else "rank 0 ran out of time .* of rank 1"
        )

    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for path, buffer in zip(paths, dead, strict=True):
        fails(layer, inputs, buffer, path, "rank 0 ran out of time .* of rank 1")
    for buffer in late + dead:
        buffer.destroy()
    with layer.buffer(5) as alone:
        assert_same_bits(layer.call(inputs, alone), expected)


@pytest.mark.slow
def test_late_or_dead_peer(device, tmp_path):
    assert exit_codes(late_then_dead, 2, tmp_path, device) == [0, -signal.SIGKILL]


def test_a_peer_that_stops_between_dispatch_and_combine(device):
    layer = Layer(device)
    inputs = layer.inputs(30)
    with layer.ranks(2, 30, timeout_s=0.5) as ranks:
        received, _ = ranks.run(lambda buffer: unfused.dispatch(*inputs, buffer))
        first, second = ranks.buffers
        data = slice(first.config.layout().symmetric_data, None)
        before = second.buffer[data].clone()
        y = unfused.combine(inputs.x.new_ones(len(received.homes), layer.hidden), received, first)
        with pytest.raises(CallFailedError, match=r"ready flag of rank 1: expected call 2 .combine., saw call 1 .disp"):
            first.check()
        assert y.isnan().all()
        assert torch.equal(second.buffer[data], before)


@pytest.mark.parametrize("tokens", [20, 900])
def test_a_peer_that_stops_after_its_routing_and_leaves_garbage(device, tokens):
    layer = Layer(device)
    inputs = layer.inputs(tokens)
    with layer.ranks(2, tokens, timeout_s=0.2, ring_rows=256) as ranks:
        first, second = ranks.buffers
        fails(layer, inputs, second, megamoe.moe, "routing of rank 0")
        layout = first.config.layout()
        first.buffer[layout.ready_flags : layout.symmetric_data] = 0  # Only the offsets remain.
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        fails(layer, inputs, first, megamoe.moe, "rank 0 ran out of time .* ready flag of rank 1")


def test_a_failed_dispatch_counts_minus_one(device):
    layer = Layer(device)
    with layer.ranks(2, 5, timeout_s=0.1) as ranks:
        assert unfused.dispatch(*layer.inputs(5), ranks.buffers[0]).rows_per_expert.tolist() == [-1] * 4


def test_ranks_that_make_different_kinds_of_call(device):
    layer = Layer(device)
    inputs = layer.inputs(5)
    with layer.ranks(2, 5, timeout_s=FOREVER_S) as ranks:
        layer.check(ranks, [inputs] * 2)  # Leaves results that could pass for the next call's.
        outputs = torch.zeros(2, *inputs.x.shape, dtype=torch.bfloat16, device=device)

        def step(buffer):
            with suppress(CallFailedError):
                layer.call(inputs, buffer, unfused.moe if buffer.rank else megamoe.moe, out=outputs[buffer.rank])

        with pytest.raises(CallFailedError):
            ranks.run(step)
        assert outputs[0].isnan().all()
        for buffer, (own, other) in zip(ranks.buffers, [("fused", "dispatch"), ("dispatch", "fused")], strict=True):
            with pytest.raises(CallFailedError, match=rf"another kind .* call 4 \({own}\), saw call 4 \({other}\)"):
                buffer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
def test_a_failure_under_graph_replay(gpu, path):
    layer = Layer(gpu)
    inputs = [layer.inputs(5), layer.inputs(5)]
    with layer.ranks(2, 5, timeout_s=0.2) as ranks:
        graphs, (y, _) = layer.capture(ranks, inputs, path)
        ranks.run(lambda buffer: graphs[buffer.rank].replay())
        assert y.isfinite().all()
        for _ in range(20):
            y.zero_()
            graphs[0].replay()
            assert y.isnan().all()
        fails(layer, inputs[0], ranks.buffers[0], path, "rank 0 ran out of time .* routing of rank 1")


@pytest.mark.gpu
@pytest.mark.parametrize("path", PATHS)
def test_two_streams_on_one_buffer(gpu, path):
    layer = Layer(gpu)
    inputs = layer.inputs(5)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with layer.ranks(2, 5) as ranks:
        graphs = [layer.capture(ranks, [inputs], path) for _ in streams]
        for stream, ((graph,), _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        fails(layer, inputs, ranks.buffers[0], path, "rank 0 began a call while another was running")
        assert all(y.isnan().all() for _, (y,) in graphs)


def test_two_threads_on_one_cpu_buffer_take_turns():
    layer = Layer(torch.device("cpu"))
    batches, outputs = [layer.inputs(200) for _ in range(4)], {}
    with layer.buffer(200) as buffer:
        threads = [
            threading.Thread(target=lambda index=index: outputs.update({index: layer.call(batches[index], buffer)}))
            for index in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for index, inputs in enumerate(batches):
            assert_same_bits(outputs[index], layer.call(inputs, buffer))


@pytest.mark.parametrize("path", PATHS)
def test_ctrl_c_ends_a_wait(device, path):
    layer = Layer(device)
    inputs = layer.inputs(5)
    with layer.ranks(2, 5, timeout_s=FOREVER_S) as ranks:
        buffer = ranks.buffers[0]
        with ctrl_c_soon(), pytest.raises(KeyboardInterrupt):
            layer.call(inputs, buffer, path)
            buffer.check()
        fails(layer, inputs, buffer, path, "rank 0 was interrupted while waiting for the routing of rank 1")


def test_a_step_that_raises_releases_the_other_local_ranks(device):
    layer = Layer(device)
    inputs = [layer.inputs(5), layer.inputs(6)]
    with layer.ranks(2, 5, timeout_s=FOREVER_S) as ranks:
        with pytest.raises(ValueError, match="x has 6 tokens"):
            layer.run(ranks, inputs[1:] * 2)
        layer.check(ranks, inputs[:1] * 2)  # No rank had begun, so nothing is lost.
        with pytest.raises(ValueError, match="x has 6 tokens"):
            layer.run(ranks, inputs)
        with pytest.raises(CallFailedError, match="rank 0 was interrupted"):
            ranks.buffers[0].check()
