"""Calls behind other kernels, beside other streams, and beside other threads' captures."""

import threading
import weakref

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import Layer, assert_same_bits
from megamoe._runtime.checks import parts_of
from megamoe.bench.models import Storage
from processes import exit_codes
from routers import random_router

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


# Its one block lets the next kernel start at once, and writes only a millisecond later.
LATE_COPY = """
extern "C" __global__ void late_copy(unsigned char* to, const unsigned char* from, int num_bytes) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long began = clock64(); clock64() - began < 2000000;) {}
  for (int at = threadIdx.x; at < num_bytes; at += blockDim.x) to[at] = from[at];
}
"""


def assert_waits_for_each(tensors, call):
    """Each tensor in turn holds zeros until the kernel just before the call has nearly ended."""
    late_copy, expected = torch.cuda._compile_kernel(LATE_COPY, "late_copy"), call()
    for tensor in tensors:
        target = tensor.view(torch.uint8)
        saved, graph = target.clone(), torch.cuda.CUDAGraph()

        def step(target=target, saved=saved):
            target.zero_()
            late_copy(block=(1024, 1, 1), args=[target, saved, target.numel()])
            return call()

        assert_same_bits(step(), expected)
        with torch.cuda.graph(graph):
            replayed = step()
        graph.replay()
        assert_same_bits(replayed, expected)


@pytest.mark.parametrize("encoding", ["mxfp4", "bf16"])
@pytest.mark.parametrize(("tokens", "has_shared"), [(8, True), (8, False), (1, False)])
def test_a_call_waits_for_a_kernel_that_lets_it_start_early(gpu, encoding, tokens, has_shared):
    """The experts are large enough to be prefetched. Except for the one token, that starts before they are written."""
    layer = Layer(gpu, hidden=2048, intermediate=768, storage=Storage(encoding, encoding if has_shared else None))
    inputs = layer.inputs(tokens)
    weights = layer.l1, layer.l2, *([layer.options["shared_l1_weights"]] if has_shared else [])
    with layer.buffer(8) as buffer:
        assert_waits_for_each([*inputs, *(parts_of(each)[0] for each in weights)], lambda: layer.call(inputs, buffer))


def test_the_router_waits_for_a_kernel_that_lets_it_start_early(gpu):
    x, options = random_router("v3", 8, 512, gpu, torch.bfloat16)
    assert_waits_for_each([x, options["gate"], options["selection_bias"]], lambda: megamoe.route(x, **options)[1])


@pytest.mark.parametrize("num_ranks", [1, 4])
def test_layers_in_a_row_each_see_the_output_of_the_last(gpu, num_ranks):
    layer = Layer(gpu, hidden=1024, intermediate=512)
    inputs = [layer.inputs(1 + 5 * rank) for rank in range(num_ranks)]

    def chain(own, run):
        for _ in range(8):
            own = own._replace(x=run(own))
        return own.x

    def step(buffer):
        torch.cuda._sleep(LATE_CYCLES)  # All eight are queued before the first starts.
        return chain(inputs[buffer.rank], lambda own: layer.call(own, buffer))

    expected = [chain(own, layer.expected) for own in inputs]
    with layer.ranks(num_ranks, 16) as ranks:
        for y, each in zip(ranks.run(step), expected, strict=True):
            assert y.isfinite().all()
            assert_same_bits(y, each)
