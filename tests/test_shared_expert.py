"""A shared expert in the same launch as the routed ones."""

import itertools

import megamoe
import pytest
import torch
from layers import CLAMP, PATHS, Layer, assert_same_bits, slice_inputs
from megamoe import reference, testing, unfused
from megamoe.bench.models import VARIANTS, Storage
from megamoe.formats.table import ENCODINGS

V4 = Storage("mxfp4", "block_fp8")
MIXTURES = [V4, Storage("int4", "bf16"), Storage("nvfp4", "block_fp8"), Storage("mxfp4", "bf16")]


def shared_pair(layer):
    return layer.options["shared_l1_weights"], layer.options["shared_l2_weights"]


# Every pair of the released two, each other one beside itself, and the mixtures that published checkpoints have.
PAIRS = [
    *itertools.product(["mxfp4", "block_fp8"], repeat=2),
    *((name, name) for name in list(ENCODINGS)[2:]),
    *((name, "bf16") for name in ("int4", "nvfp4", "mxfp4", "row_fp8")),
    *(("nvfp4", name) for name in ("block_fp8", "row_fp8")),
    ("mxfp4", "mxfp8"),
]
OTHER_PAIRS = [
    pytest.param(*pair, marks=pytest.mark.slow) for pair in itertools.product(ENCODINGS, repeat=2) if pair not in PAIRS
]


@pytest.mark.parametrize(("routed", "shared"), PAIRS + OTHER_PAIRS)
@pytest.mark.parametrize("variant", [None, VARIANTS["gpt-oss-120b"]], ids=["plain", "biases"])
def test_each_kind_beside_each_kind(device, routed, shared, variant):
    layer = Layer(device, hidden=320, intermediate=192, variant=variant, storage=Storage(routed, shared))
    inputs = [layer.inputs(tokens, masked_ratio=0.2) for tokens in (70, 0, 1, 21)]
    with layer.ranks(4, 70) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        outputs = layer.check(ranks, inputs)
    assert_same_bits(outputs[3], layer.expected(inputs[3]))
    without = layer.reference(inputs[0], shared_l1_weights=None, shared_l2_weights=None)
    assert testing.relative_error(outputs[0], without) > 2 * testing.REFERENCE_LIMIT


@pytest.mark.parametrize("width", [64, 320, 768])
@pytest.mark.parametrize("ring_rows", [256, None])
def test_it_may_be_narrower_or_wider_than_the_routed_ones(device, width, ring_rows):
    layer = Layer(device, experts=4, hidden=128, intermediate=256)
    layer.share("block_fp8", width)
    with layer.ranks(2, 600, ring_rows=ring_rows, num_shared_experts=3) as ranks:
        for sizes in ((600, 290), (0, 0), (3, 257)):
            layer.check(ranks, [layer.inputs(tokens, masked_ratio=0.3) for tokens in sizes], sample=16)


@pytest.mark.parametrize("path", PATHS)
def test_it_is_added_after_the_last_slot(device, path):
    """Two slots that cancel, and are so large that a sum that began with the shared expert would lose it."""
    layer = Layer(device, storage=V4)
    x = layer.inputs(9).x
    ids, weights = torch.full((9, 2), 5, device=device), torch.tensor([2.0**40, -(2.0**40)], device=device).expand(9, 2)
    alone = unfused.shared_expert(x, *shared_pair(layer), activation_clamp=CLAMP)
    with layer.buffer(9) as buffer:
        assert torch.equal(layer.call((x, ids, weights), buffer, path), alone) and alone.any()
        assert torch.equal(layer.call((x, ids - 6, weights), buffer, path), alone)


def test_it_has_the_bits_of_one_more_slot_with_weight_one(device):
    layer, wider = Layer(device, topk=2), Layer(device, topk=3)
    inputs = layer.inputs(300)
    ids, weights = (torch.nn.functional.pad(part, (0, 1), value=1) for part in inputs[1:])
    layer.options |= {
        "shared_l1_weights": [part[1:2] for part in layer.l1],
        "shared_l2_weights": [part[1:2] for part in layer.l2],
    }
    assert_same_bits(layer.expected(inputs), wider.expected(testing.Inputs(inputs.x, ids, weights)))


@pytest.mark.parametrize("storage", MIXTURES, ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_a_gate_scales_its_row(device, path, storage):
    layer = Layer(device, storage=storage)
    inputs = layer.inputs(37, masked_ratio=0.2)
    gate = torch.rand(37, device=device, generator=layer.generator)
    with layer.buffer(37) as buffer:
        y = layer.call(inputs, buffer, path, shared_gate=gate)
        layer.assert_matches_references(y, inputs, shared_gate=gate)
        assert_same_bits(layer.call(inputs, buffer, shared_gate=gate.double()[:, None]), y)
        assert_same_bits(layer.call(inputs, buffer, path, shared_gate=torch.ones_like(gate)), layer.expected(inputs))
        for bad, message in ((gate[1:], r"shared_gate has shape \[36\]"), (gate.long(), "shared_gate has dtype")):
            with pytest.raises((ValueError, TypeError), match=message):
                layer.call(inputs, buffer, path, shared_gate=bad)
        with pytest.raises(ValueError, match="no shared expert to scale"):
            layer.call(inputs, buffer, path, shared_gate=gate, shared_l1_weights=None, shared_l2_weights=None)
    with layer.buffer(10) as small:
        module = torch.compile(layer.module(small), fullgraph=True, backend="aot_eager")
        assert_same_bits(module(*slice_inputs(inputs, slice(10)), shared_gate=gate[:10]), y[:10])
        assert_same_bits(module.forward_in_chunks(*inputs, shared_gate=gate), y)


@pytest.mark.parametrize("storage", MIXTURES, ids=str)
def test_the_output_may_be_the_input(device, storage):
    layer = Layer(device, storage=storage)
    inputs = layer.inputs(300)
    expected = layer.expected(inputs)
    with layer.buffer(300) as buffer:
        assert_same_bits(layer.call(inputs, buffer, out=inputs.x), expected)


def test_the_call_on_staged_inputs_and_a_pair_of_matrices(device):
    layer = Layer(device, storage=V4)
    matrices = [tuple(part[0] for part in pair) for pair in layer.stored_shared.values()]
    shared = dict(zip(layer.stored_shared, megamoe.transform_weights_for_mega_moe(*matrices), strict=True))
    inputs = layer.inputs(12)
    y = torch.empty_like(inputs.x)
    with layer.buffer(12) as buffer:
        testing.fill_buffer(buffer, megamoe.quantize_fp8(inputs.x), *inputs[1:])
        megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, **layer.options | shared)
    assert_same_bits(y, layer.expected(inputs))
    expected = reference.moe(
        *inputs, layer.w1, layer.w2, activation_clamp=CLAMP, **dict(zip(shared, matrices, strict=True))
    )
    assert torch.equal(expected, layer.reference(inputs))


@pytest.mark.parametrize("storage", MIXTURES, ids=str)
def test_a_failed_call_leaves_nan_and_not_the_shared_results(device, storage):
    layer = Layer(device, storage=storage)
    inputs = layer.inputs(300)
    with layer.ranks(2, 300, timeout_s=0.2) as ranks:
        y = layer.call(inputs, ranks.buffers[0])
        with pytest.raises(megamoe.CallFailedError):
            ranks.buffers[0].check()
    assert y.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("storage", MIXTURES, ids=str)
def test_every_tile_width_of_the_shared_expert(gpu, storage):
    layer = Layer(gpu, experts=4, hidden=1088, intermediate=576, storage=storage)
    inputs = layer.inputs(700)
    expected = layer.expected(inputs)
    for num_sms in (3, None):
        with layer.ranks(1, 700, num_sms=num_sms) as ranks:
            for tokens in (1, *range(15, 290, 16), 700):
                (y,) = layer.check(ranks, [slice_inputs(inputs, slice(tokens))], sample=8)
                assert_same_bits(y, expected[:tokens])


def test_a_module_keeps_it_in_its_state_and_compiles(device):
    layer, other = (Layer(device, seed=seed, storage=Storage("block_fp8", "mxfp4")) for seed in (0, 1))
    inputs = layer.inputs(10)
    with layer.buffer(10) as buffer:
        state, module = layer.module(buffer).state_dict(), other.module(buffer)
        module.half().load_state_dict(state)
        assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), layer.expected(inputs))
        with pytest.raises(ValueError, match="l1_blocks is block_fp8 but the layer's is mxfp4"):
            megamoe.MegaMoE(buffer).load_state_dict(state)
        empty = megamoe.MegaMoE(buffer, encoding="block_fp8")
        without = megamoe.MegaMoE(buffer, empty.l1_weights, empty.l2_weights)
        with pytest.raises(ValueError, match="only one of the state and the layer has shared_l1_blocks"):
            without.load_state_dict(state, strict=False)
        assert not without.l1_blocks.any()
        with pytest.raises(ValueError, match="make it with no shared_l1_weights"):
            module.load_state_dict(empty.state_dict(), strict=False)


@pytest.mark.parametrize("path", PATHS)
def test_bad_shared_experts_are_refused(device, path):
    layer, wide, other = Layer(device, storage=V4), Layer(device), Layer(device, hidden=384, storage=V4)
    wide.share("mxfp4", 320)
    (l1, l2), inputs = shared_pair(layer), layer.inputs(4)
    with layer.buffer(4) as buffer:
        for pair, message in [
            ((l1, None), "pass both, or neither"),
            ((None, l2), "pass both, or neither"),
            ((l2, l1), "pass l1 before l2"),
            (shared_pair(other), "whose H is 256"),
            ((layer.l1, layer.l2), "only one shared expert is built; join them"),
            (shared_pair(wide), "has I = 320 but the buffer has room for 128; .* num_shared_experts=3"),
            (layer.stored_shared.values(), "shared_l1_weights has shapes .* not packed"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                layer.call(inputs, buffer, path, **dict(zip(layer.stored_shared, pair, strict=True)))
        assert_same_bits(layer.call(inputs, buffer, path), layer.expected(inputs))
    with pytest.raises(ValueError, match="num_shared_experts is -1"):
        layer.buffer(4, num_shared_experts=-1)
