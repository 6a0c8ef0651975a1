"""A token's bits depend on that token alone."""

import pytest
import torch
from layers import Layer, assert_same_bits, slice_inputs
from megamoe.bench.models import Storage

OTHERS = ["bf16", "int4", "row_fp8", "mxfp8"]


@pytest.fixture(params=["mxfp4", "nvfp4", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def case(device, request):
    # On the GPU, K is long enough for carries, and there are enough rows for the widest tiles.
    on_gpu = device.type == "cuda"
    layer = Layer(device, 8, 3, *((2304, 1152) if on_gpu else (256, 128)), storage=Storage(request.param))
    inputs = layer.inputs(1360 if on_gpu else 120, masked_ratio=0.05)
    with layer.buffer(len(inputs.x)) as buffer:
        yield layer, inputs, buffer, layer.call(inputs, buffer)


def test_alone(case):
    layer, inputs, buffer, expected = case
    for token in (0, 1, 77, len(expected) - 1):
        rows = slice(token, token + 1)
        assert_same_bits(layer.call(slice_inputs(inputs, rows), buffer), expected[rows])


def test_at_any_place_in_any_batch(case):
    layer, inputs, buffer, expected = case
    for size in [*range(3, len(expected), 41), len(expected)]:
        rows = torch.randperm(len(expected), device=layer.device, generator=layer.generator)[:size]
        assert_same_bits(layer.call(slice_inputs(inputs, rows), buffer), expected[rows])


def test_beside_nan_and_huge_tokens(case):
    layer, inputs, buffer, expected = case
    x = inputs.x.clone()
    x[0::3] = torch.nan
    x[1::3] *= 1e20
    y = layer.call(inputs._replace(x=x), buffer)
    assert_same_bits(y[2::3], expected[2::3])
    assert y[0::3][(inputs.topk_idx[0::3] >= 0).any(1)].isnan().all()


@pytest.mark.parametrize("num_ranks", [2, 4, 8])
def test_at_any_rank_count(case, num_ranks):
    layer, inputs, _, expected = case
    cuts = [len(expected) * rank**2 // num_ranks**2 for rank in range(num_ranks + 1)]
    with layer.ranks(num_ranks, len(expected)) as ranks:
        outputs = ranks.run(
            lambda buffer: layer.call(slice_inputs(inputs, slice(*cuts[buffer.rank : buffer.rank + 2])), buffer)
        )
    assert_same_bits(torch.cat(outputs), expected)


@pytest.mark.parametrize("encoding", ["mxfp4", "bf16"])
def test_when_a_rank_is_ahead_of_its_peers_routes(device, encoding):
    """An idle rank has its plan while the peer's one router is still placing slots, over those of the last call."""
    layer, tokens = Layer(device, 64, 8, storage=Storage(encoding)), 4096 if device.type == "cuda" else 16
    batches = [layer.inputs(tokens) for _ in range(3)]
    expected = [layer.expected(batch) for batch in batches]
    with layer.ranks(2, tokens, num_sms=3) as ranks:
        for batch, bits in zip(batches, expected, strict=True):
            assert_same_bits(layer.run(ranks, [layer.inputs(0), batch])[1], bits)


@pytest.mark.parametrize("encoding", ["mxfp4", "bf16"])
@pytest.mark.parametrize("tokens", [2, 5])
def test_a_wrong_guess_of_the_first_token_leaves_no_trace(device, encoding, tokens):
    """A rank's first routes are pulled as token 0 before they are read. Here that token is NaN, and has none."""
    layer = Layer(device, 8, 3, storage=Storage(encoding))
    batch = layer.inputs(tokens)
    batch.x[0], batch.topk_idx[0] = torch.nan, -1
    expected = layer.expected(batch)
    with layer.ranks(2, tokens) as ranks:
        for y in layer.run(ranks, [batch, batch]):
            assert y.isfinite().all()
            assert_same_bits(y, expected)


@pytest.mark.parametrize("num_sms", [1, 2, 7, 64])
@pytest.mark.parametrize("share", [1, 6])
def test_with_any_num_sms(case, num_sms, share):
    layer, inputs, _, expected = case
    rows = slice(len(expected) // share)
    with layer.buffer(len(expected), num_sms=num_sms) as buffer:
        assert_same_bits(layer.call(slice_inputs(inputs, rows), buffer), expected[rows])
