"""Over drawn shapes, ranks, routings and sequences of calls, a token always gets the bits that it gets alone."""

import time
from typing import NamedTuple

import megamoe
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Layer, assert_same_bits, own_experts, slice_inputs
from megamoe import testing, unfused
from megamoe.bench.models import VARIANTS

ROUTINGS = {
    "uniform": lambda ids, experts: ids,
    "skewed": lambda ids, experts: ids**3 // experts**2,
    "first expert": lambda ids, experts: ids * 0,
    "last experts": lambda ids, experts: experts - 1 - ids % 2,
    "some out of range": lambda ids, experts: 3 * ids - experts,
    "all unused": lambda ids, experts: ids + experts,
}


class Call(NamedTuple):
    kind: str
    routing: str
    tokens: list[int]
    from_fp8: list[bool]
    ids_dtype: torch.dtype
    late_rank: int | None


class Plan(NamedTuple):
    num_ranks: int
    sizes: dict
    capacity: int
    options: dict
    calls_before_wrap: int | None
    calls: list[Call]


@st.composite
def plans(draw, on_gpu):
    num_ranks = draw(st.sampled_from([1, 2, 3, 4, 5, 8]))
    features = st.integers(1, 40 if on_gpu else 6).map(lambda steps: 64 * steps)
    sizes = {
        "experts": num_ranks * draw(st.integers(1, 9)),
        "topk": draw(st.integers(1, 9)),
        "hidden": draw(features),
        "intermediate": draw(features),
        "variant": draw(st.sampled_from([None, None, *VARIANTS.values()])),
    }
    capacity = draw(st.one_of(st.integers(1, 9), st.integers(10, 1200 if on_gpu else 120)))
    options = {
        "ring_rows": draw(st.sampled_from([None, 256, 512, 1792, 3328])),
        "num_sms": draw(st.sampled_from([None, 1, 2, 3, 7])),
    }

    def each_rank(strategy):
        return st.lists(strategy, min_size=num_ranks, max_size=num_ranks)

    call = st.builds(
        Call,
        st.sampled_from(["fused", "from the buffer", "unfused", "fused within unfused"]),
        st.sampled_from(list(ROUTINGS)),
        each_rank(st.one_of(st.just(capacity), st.integers(0, capacity))),
        each_rank(st.booleans()),
        st.sampled_from([torch.int64, torch.int32]),
        st.none() | st.integers(0, num_ranks - 1),
    )
    wrap = draw(st.none() | st.integers(0, 6))
    return Plan(num_ranks, sizes, capacity, options, wrap, draw(st.lists(call, min_size=1, max_size=5)))


def make_inputs(layer, call):
    shape, device, generator = (sum(call.tokens), layer.topk), layer.device, layer.generator
    ids = torch.randint(layer.experts, shape, device=device, generator=generator)
    return testing.Inputs(
        torch.randn(shape[0], layer.hidden, device=device, generator=generator).bfloat16(),
        ROUTINGS[call.routing](ids, layer.experts).to(call.ids_dtype),
        torch.rand(shape, device=device, generator=generator),
    )


def make_call(layer, kind, inputs, quantized, buffer):
    (l1, l2), options = layer.weights_of(buffer), layer.options_of(own_experts(buffer))
    if kind == "from the buffer":
        y = torch.empty((len(inputs.topk_idx), layer.hidden), dtype=torch.bfloat16, device=layer.device)
        testing.fill_buffer(buffer, *quantized)
        megamoe.fp8_fp4_mega_moe(y, l1, l2, buffer, **options)
        return [y]
    if kind != "fused within unfused":
        return [layer.call(inputs, buffer, megamoe.moe if kind == "fused" else unfused.moe)]
    received = unfused.dispatch(*inputs, buffer)
    between, counts = layer.call(inputs, buffer), received.rows_per_expert
    l1_bias, l2_bias = options.pop("l1_bias", None), options.pop("l2_bias", None)
    gate_up = unfused.grouped_gemm(received.tokens, l1, counts, num_sms=buffer.num_sms, bias=l1_bias)
    hidden = unfused.swiglu(gate_up, received.routing_weights, counts, **options)
    second = {"bias": l2_bias, "bias_factors": received.routing_weights}
    rows = unfused.grouped_gemm(hidden, l2, counts, num_sms=buffer.num_sms, **second)
    return [between, unfused.combine(rows, received, buffer)]


@pytest.mark.slow
@given(data=st.data())
def test_any_sequence_of_calls(device, data):
    plan = data.draw(plans(device.type == "cuda"))
    layer = Layer(device, **plan.sizes)
    batches = [make_inputs(layer, call) for call in plan.calls]
    quantized = [batch._replace(x=megamoe.quantize_fp8(batch.x)) for batch in batches]
    with layer.buffer(plan.num_ranks * plan.capacity) as alone:
        expected = [layer.call(batch, alone, unfused.moe) for batch in batches]
        for batch in quantized:
            testing.fill_buffer(alone, *batch)  # Loads the copying kernels while no peer is waiting.
    for batch, y in zip(batches, expected, strict=True):
        sample = slice(None, None, max(1, len(y) // 16))
        # A few rows scatter more widely: one large activation can decide a row's error.
        if y[sample].any(1).sum() >= 8:
            layer.assert_matches_references(y[sample], slice_inputs(batch, sample))
        else:
            assert testing.relative_error(y[sample], layer.reference(slice_inputs(batch, sample))) <= 0.15

    def step(buffer):
        outputs = []
        for index, call in enumerate(plan.calls):
            rows = slice(sum(call.tokens[: buffer.rank]), sum(call.tokens[: buffer.rank + 1]))
            inputs = slice_inputs(batches[index], rows)
            as_fp8 = inputs._replace(x=tuple(part[rows] for part in quantized[index].x))
            time.sleep(0.003 if call.late_rank == buffer.rank else 0)
            results = make_call(layer, call.kind, as_fp8 if call.from_fp8[buffer.rank] else inputs, as_fp8, buffer)
            outputs += [(y, expected[index][rows]) for y in results]
        return outputs

    with layer.ranks(plan.num_ranks, plan.capacity, **plan.options) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
            if plan.calls_before_wrap is not None:
                testing.wrap_call_numbers_after(buffer, plan.calls_before_wrap)
        for outputs in ranks.run(step):
            for y, alone in outputs:
                assert_same_bits(y, alone)
