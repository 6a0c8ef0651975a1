"""What only a GPU can show: model-sized layers, CUDA graphs, and the launch itself."""

import json

import megamoe
import pytest
import torch
from layers import CLAMP, Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import MODELS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["v4-pro", "v4-flash"])
@pytest.mark.parametrize(
    ("num_ranks", "sizes"),
    [(1, [1, 2, 16, 128, 512, 1000, 2048, 8192]), (2, [1, 300, 8192]), (8, [1, 16, 128, 1024])],
    ids=["1 rank", "2 ranks", "8 ranks"],
)
def test_model_shapes(gpu, name, num_ranks, sizes):
    hidden, intermediate, experts, topk = MODELS[name]
    layer = Layer(gpu, experts // 8 * num_ranks, topk, hidden, intermediate)
    with layer.ranks(num_ranks, max(sizes)) as ranks:
        for tokens in sizes:
            # Uneven: rank 0 is full, and later ranks have fewer and fewer.
            inputs = [
                layer.inputs(tokens - tokens * rank // (num_ranks + 1), masked_ratio=0.1) for rank in range(num_ranks)
            ]
            layer.check(ranks, inputs, sample=8)


def test_each_entry_point_is_one_launch_and_never_synchronizes(gpu):
    layer = Layer(gpu)
    inputs, statistics = layer.inputs(16), torch.zeros(8, dtype=torch.int32, device=gpu)
    with layer.buffer(16) as buffer, torch.profiler.profile(acc_events=True) as profile:
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        blocked = torch.cuda.Event()
        blocked.record()
        y = layer.call(inputs, buffer, cumulative_local_expert_recv_stats=statistics)
        megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, activation_clamp=CLAMP)
        assert not blocked.query()
        buffer.check()
    kernels = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert ["mega_moe" in name for name in kernels if "spin_kernel" not in name] == [True, True]


def test_back_to_back_calls_never_see_stale_data(gpu):
    layer = Layer(gpu, experts=16, topk=4, hidden=1024, intermediate=512)
    rounds = [[layer.inputs(count) for count in counts] for counts in ((300, 1, 0, 77), (5, 300, 300, 129))]
    with layer.ranks(4, 300, ring_rows=768) as ranks:
        expected = [layer.check(ranks, inputs) for inputs in rounds]
        for _ in range(10):
            outputs = ranks.run(lambda buffer: [layer.call(rounds[i % 2][buffer.rank], buffer) for i in range(16)])
            for rank, calls in enumerate(outputs):
                for i, y in enumerate(calls):
                    assert_same_bits(y, expected[i % 2][rank])


def test_packing_can_be_captured_and_matches_the_cpu(gpu):
    weights = testing.random_experts(3, 384, 256, torch.Generator(gpu).manual_seed(0))
    on_cpu = megamoe.transform_weights_for_mega_moe(*(tuple(part.cpu() for part in pair) for pair in weights))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = megamoe.transform_weights_for_mega_moe(*weights, validate=False)
    graph.replay()
    for got, expected in zip((*captured[0], *captured[1]), (*on_cpu[0], *on_cpu[1]), strict=True):
        assert_same_bits(got.cpu(), expected)


def test_the_transform_needs_little_extra_memory(gpu):
    weights = testing.random_experts(48, 7168, 3072, torch.Generator(gpu).manual_seed(0))
    weights = [(codes, (exponents.int() << 23).view(torch.float32)) for codes, exponents in weights]
    torch.cuda.reset_peak_memory_stats()
    packed = megamoe.transform_weights_for_mega_moe(*weights)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**30
    assert len(packed[0][0]) == 48


def test_the_timeline_changes_no_bits_and_covers_every_stage(gpu, tmp_path):
    layer = Layer(gpu, hidden=1024, intermediate=512)
    inputs = layer.inputs(500)
    with layer.buffer(500) as buffer:
        expected = layer.call(inputs, buffer)
        with megamoe.record_timeline(buffer) as timeline:
            assert_same_bits(layer.call(inputs, buffer), expected)
        spans = timeline.spans()
        layer.call(inputs, buffer)
        assert timeline.spans() == spans
    assert {span.activity for span in spans} >= {
        "route",
        "pull",
        "GEMM 1",
        "SwiGLU",
        "restage",
        "GEMM 2",
        "push",
        "sum",
    }
    assert {span.block for span in spans} == set(range(buffer.num_sms))
    timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(spans)
