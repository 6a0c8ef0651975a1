"""Buffers beside other streams and other threads' captures."""

import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits
from processes import exit_codes

pytestmark = pytest.mark.gpu

LATE_CYCLES = 30_000_000


def run_two_micro_batches(rank, device):
    layer = Layer(device)
    buffers = [layer.buffer(64, dist.group.WORLD) for _ in range(2)]
    streams, batches = [torch.cuda.Stream() for _ in buffers], [layer.inputs(64), layer.inputs(24)]
    expected = [layer.expected(batch) for batch in batches]
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for late_rank, order in ((None, (0, 1)), (0, (0, 1)), (1, (0, 1)), (None, (rank, 1 - rank))):
        dist.barrier()
        results = {}
        for index in order:
            with torch.cuda.stream(streams[index]):
                if index == 0 and rank == late_rank:
                    torch.cuda._sleep(LATE_CYCLES)
                results[index] = layer.call(batches[index], buffers[index])
        for index, buffer in enumerate(buffers):
            buffer.check()
            assert_same_bits(results[index], expected[index])

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index, stream in enumerate(streams):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                results[index] = layer.call(batches[index], buffers[index])
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    dist.barrier()
    graph.replay()
    buffers.pop().destroy()
    assert_same_bits(torch.cat([results[0], results[1]]), torch.cat(expected))
    assert buffers[0].native().num_workers == buffers[0].num_sms
    assert_same_bits(layer.call(batches[0], buffers[0]), expected[0])


def test_two_buffers_end_in_whichever_order_they_start(gpu, tmp_path):
    assert exit_codes(run_two_micro_batches, 2, tmp_path, gpu) == [0, 0]


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("transport", ["symmetric", "collective"])
def test_a_buffer_that_another_thread_drops_leaves_a_capture_whole(gpu, mode, transport):
    layer, graph = Layer(gpu), torch.cuda.CUDAGraph()
    inputs, old = layer.inputs(8), [layer.buffer(8, transport=transport)]
    expected, memory = layer.expected(inputs), weakref.ref(old[0].native())
    with layer.buffer(8) as buffer:
        with torch.cuda.graph(graph, capture_error_mode=mode):
            y = layer.call(inputs, buffer)
            thread = threading.Thread(target=old.clear)
            thread.start()
            thread.join()
            y = y.clone()
        graph.replay()
        buffer.check()
        assert_same_bits(y, expected)
        assert memory() is None
