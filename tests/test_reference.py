"""The reference that rounds where the kernel does."""

import megamoe
import pytest
import torch
from layers import PATHS, Layer
from megamoe import testing
from megamoe.bench.models import VARIANTS, Storage
from megamoe.formats.table import ENCODINGS


@pytest.mark.parametrize("function", PATHS)
@pytest.mark.parametrize("transport", ["symmetric", "collective"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_path_is_close_to_it(device, function, transport, encoding):
    layer = Layer(device, hidden=320, variant=VARIANTS["gpt-oss-120b"], storage=Storage(encoding, encoding))
    inputs = layer.inputs(50, masked_ratio=0.1)
    inputs.topk_idx[::3, 1] = inputs.topk_idx[::3, 0]  # Each slot is rounded apart, also of one expert.
    with layer.buffer(50, transport=transport) as buffer:
        for x in (inputs.x, *(megamoe.quantize_fp8(inputs.x, name) for name in buffer.token_type.scale_formats)):
            layer.assert_matches_references(layer.call(inputs._replace(x=x), buffer, function), inputs._replace(x=x))


@pytest.mark.parametrize(
    "mistake",
    [
        pytest.param(lambda y: y * 1.02, id="a scale 2% off"),
        pytest.param(lambda y: y.index_fill(1, torch.tensor([7]), 0), id="one feature of 2048 lost"),
    ],
)
def test_it_catches_what_the_exact_one_lets_pass(mistake):
    layer = Layer(torch.device("cpu"), hidden=2048)
    inputs = layer.inputs(64)
    wrong = mistake(layer.expected(inputs).double())
    assert testing.relative_error(wrong, layer.reference(inputs)) <= testing.REFERENCE_LIMIT
    assert testing.relative_error(wrong, layer.reference(inputs, rounded=True)) > testing.ROUNDED_REFERENCE_LIMIT


@pytest.mark.parametrize("wrong", ["l1", "l2"])
def test_a_fault_of_two_percent_in_either_projection_is_caught(device, wrong):
    layer = Layer(device, variant=VARIANTS["gpt-oss-120b"], storage=Storage("mxfp4", "block_fp8"))
    inputs = layer.inputs(5)
    layer.assert_each_half_matches(layer.expected(inputs), inputs)
    layer.options.update(dict.fromkeys(["shared_l1_weights", "shared_l2_weights"]))
    layer.stored_shared = {}
    getattr(layer, wrong)[1].mul_(1.02)
    with pytest.raises(AssertionError):
        layer.assert_matches_references(layer.expected(inputs), inputs)
