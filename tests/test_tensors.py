"""Arguments that are not what they seem: tensors with no memory, outputs over inputs, and other kinds of integer."""

import copy
import subprocess
import sys
from pathlib import Path

import megamoe
import numpy as np
import pytest
import torch
import torch.distributed as dist
from checkpoints import NUMBERS, tensors_of, write
from layers import PATHS, Layer, assert_same_bits
from megamoe import unfused
from megamoe.bench.models import Storage, Variant
from megamoe.checkpoint import Checkpoint
from processes import exit_codes
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

CHUNKED = {"transport": "collective", "decode_tokens": 4, "chunk_tokens": 8}


def freed(tensor, num_bytes=0):
    tensor = torch.stack([tensor, tensor])[1]  # Its address is then not null.
    tensor.untyped_storage().resize_(num_bytes)
    return tensor


def cut_short(tensor):
    return freed(tensor, 2 * tensor.nbytes - 1)


def wrapped(tensor):
    return TwoTensor(tensor, tensor)


def calls_of(layer, buffer):
    """Each public function that launches a kernel, with all the tensors that it can take."""
    x, ids, weights = layer.inputs(8)
    statistics = torch.zeros(8, dtype=torch.int32, device=layer.device)
    routed = {"l1_weights": layer.l1, "l2_weights": layer.l2}
    whole = routed | layer.options | {"buffer": buffer, "cumulative_local_expert_recv_stats": statistics}
    tokens = {"x": x, "topk_idx": ids, "topk_weights": weights}
    sent = unfused.dispatch(x, ids, weights, buffer)
    counts, factors = sent.rows_per_expert, sent.routing_weights
    gate_up = unfused.grouped_gemm(sent.tokens, layer.l1, counts)
    rows = unfused.grouped_gemm(unfused.swiglu(gate_up, factors, counts), layer.l2, counts)
    unfused.combine(rows, sent, buffer)
    table = megamoe.replica_table(range(8), layer.device)
    return [
        (megamoe.moe, whole | tokens | {"out": torch.empty_like(x)}),
        (megamoe.moe, whole | tokens | {"x": megamoe.quantize_fp8(x)}),
        (unfused.moe, whole | tokens | {"out": torch.empty_like(x)}),
        (megamoe.fp8_fp4_mega_moe, whole | {"y": torch.empty_like(x)}),
        (layer.module(buffer, range(8)), tokens),
        (layer.module(buffer).forward_in_chunks, tokens),
        (unfused.grouped_gemm, {"tokens": rows, "weights": layer.l1, "rows_per_expert": counts, "out": gate_up}),
        (unfused.swiglu, {"gate_up": gate_up, "routing_weights": factors, "rows_per_expert": counts}),
        (unfused.stage_tokens, {"x": x}),
        (megamoe.map_experts, {"topk_idx": ids, "table": table, "num_logical_experts": 8}),
        (megamoe.pack_weights, {"weights": layer.w1}),
        (megamoe.transform_weights_for_mega_moe, {"l1_weights": layer.w1, "l2_weights": layer.w2}),
        (megamoe.replace_expert, routed | {"local_expert": 1, "projection": "down", "weights": x.new_ones(256, 128)}),
    ]


def each_tensor_changed(arguments, change):
    for name, value in arguments.items():
        leaves, shape = tree_flatten(value)
        for index, leaf in enumerate(leaves):
            if torch.is_tensor(leaf):
                yield (
                    name,
                    arguments | {name: tree_unflatten([*leaves[:index], change(leaf), *leaves[index + 1 :]], shape)},
                )


def full_layer(device):
    return Layer(device, variant=Variant(biases=True), storage=Storage(shared="mxfp4"))


@pytest.mark.parametrize("change", [freed, cut_short, wrapped])
def test_a_tensor_without_memory_is_refused_by_name(device, change):
    layer = full_layer(device)
    with layer.buffer(8) as buffer:
        for function, arguments in calls_of(layer, buffer):
            for name, changed in each_tensor_changed(arguments, change):
                with pytest.raises(TypeError, match=f"^{name}.*(was freed|no dense memory)"):
                    function(**changed)
        buffer.check()


def test_sparse_and_batched_tensors_are_refused(device):
    layer = Layer(device)
    x, ids, weights = layer.inputs(4)
    with layer.buffer(8) as buffer:
        with pytest.raises(TypeError, match=r"^topk_weights is a torch\.sparse_coo tensor"):
            layer.call((x, ids, weights.to_sparse()), buffer)
        for transform, argument in ((torch.vmap, x[None]), (torch.func.functionalize, x)):
            with pytest.raises(TypeError, match=r"^x "):
                transform(lambda x: layer.call((x, ids, weights), buffer))(argument)


def pass_pending_tensors(rank):
    def pending(tensor):
        if tensor.dtype == torch.float8_e4m3fn:  # Gloo cannot add these.
            return AsyncCollectiveTensor(tensor.clone())
        return all_reduce(tensor, "sum", dist.group.WORLD)

    layer = full_layer(torch.device("cpu"))
    with layer.buffer(8) as buffer:
        calls = calls_of(layer, buffer)
        for function, arguments in calls:
            for _, changed in each_tensor_changed(arguments, pending):
                function(**changed)
        for function, arguments in calls[:3]:
            expected = function(**arguments).clone()
            for _, changed in each_tensor_changed(arguments, pending):
                assert_same_bits(function(**changed), expected)


@pytest.mark.slow
def test_a_pending_collective_is_waited_for(tmp_path):
    assert exit_codes(pass_pending_tensors, 1, tmp_path) == [0]


@pytest.mark.parametrize("function", PATHS)
@pytest.mark.parametrize("options", [{}, CHUNKED], ids=["symmetric", "collective"])
def test_an_output_over_any_input_gives_the_same_bits(device, function, options):
    layer = full_layer(device)
    x, ids, weights = inputs = layer.inputs(40)
    expected, (codes, scales) = layer.expected(inputs), megamoe.quantize_fp8(x)
    room = torch.zeros((120, 256), dtype=torch.bfloat16, device=device)

    def moved(tensor, row):
        return room[row:].view(-1).view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)

    with layer.buffer(40, **options) as buffer:
        for arrange in (
            *(lambda row=row: (moved(x, row), ids, weights) for row in (16, 39, 40, 41, 64)),
            lambda: (x, moved(ids, 40), moved(weights, 44)),
            lambda: ((moved(codes, 40), moved(scales, 62)), ids, weights),
        ):
            assert_same_bits(layer.call(arrange(), buffer, function, out=room[40:80]), expected)


@pytest.mark.parametrize("function", PATHS)
def test_an_output_over_the_weights_is_refused(device, function):
    layer = Layer(device)
    before, out = layer.l2[0].clone(), layer.l2[0].view(torch.bfloat16).flatten()[256:1280].view(4, 256)
    with layer.buffer(4) as buffer, pytest.raises(ValueError, match=r"^out overlaps the layer's weights"):
        layer.call(layer.inputs(4), buffer, function, out=out)
    assert torch.equal(layer.l2[0], before)


@pytest.mark.parametrize("options", [{}, CHUNKED], ids=["symmetric", "collective"])
@pytest.mark.parametrize("clamp", [None, 10.0])
@pytest.mark.parametrize("encoding", ["mxfp4", "block_fp8"])
def test_an_infinite_token_corrupts_its_own_row_alone(device, options, clamp, encoding):
    layer = Layer(device, variant=Variant(activation_clamp=clamp), storage=Storage(encoding))
    x, ids, weights = layer.inputs(6)
    corrupted, others = x.clone(), [0, 1, 3, 5]
    corrupted[2, 1], corrupted[4, 200] = torch.inf, -torch.inf
    with layer.buffer(6, **options) as buffer:
        for form in (torch.clone, megamoe.quantize_fp8, lambda x: megamoe.quantize_fp8(x, "fp32")):
            for function in (megamoe.moe, unfused.moe):
                y, clean = (layer.call((form(rows), ids, weights), buffer, function) for rows in (corrupted, x))
                assert y[[2, 4]].isnan().all()
                assert_same_bits(y[others], clean[others])
    for form in ("ue8m0", "fp32"):
        values = megamoe.reference.dequantize_fp8(*megamoe.quantize_fp8(corrupted, form))
        assert values.isfinite().all(1).tolist() == [True, True, False, True, False, True]


@pytest.mark.parametrize("integer", [np.int64, np.uint16, torch.tensor])
def test_anything_with_an_index_is_an_integer(integer, tmp_path):
    layer = Layer(torch.device("cpu"))
    inputs, sizes = layer.inputs(5), [integer(size) for size in (8, 64, 2, 256, 128)]
    expected, options = layer.expected(inputs), {"num_sms": integer(2), "num_shared_experts": integer(2)}
    buffer = megamoe.get_symm_buffer_for_mega_moe(None, *sizes, "cpu", **options, ring_rows=integer(512))
    assert type(buffer.hidden) is type(buffer.num_sms) is int
    assert_same_bits(layer.call(inputs, buffer, tag=integer(3)), expected)
    with megamoe.LocalRanks(integer(2), *sizes, "cpu") as ranks:
        assert_same_bits(layer.run(ranks, [inputs] * 2)[1], expected)

    module, backwards = layer.module(buffer, range(8)), [integer(expert) for expert in range(7, -1, -1)]
    assert module.move_experts(backwards) == 8
    assert_same_bits(module.forward_in_chunks(*inputs, max_tokens=integer(65)), expected)
    twin, down = copy.deepcopy(module), torch.randn(256, 128)
    module.replace_expert(integer(3), "down", down)
    megamoe.replace_expert(twin.l1_weights, twin.l2_weights, integer(4), "down", down)
    assert torch.equal(module.l2_blocks, twin.l2_blocks)
    physical = megamoe.map_experts(inputs.topk_idx, megamoe.replica_table(backwards), integer(8), integer(0))
    assert torch.equal(physical.long(), 7 - inputs.topk_idx)
    assert megamoe.propose_placement([1] * 8, backwards, integer(2)) == list(range(7, -1, -1))

    write(tmp_path, tensors_of([layer] * len(NUMBERS)))
    checkpoint = Checkpoint(tmp_path)
    for experts in (np.arange(4), torch.arange(4), backwards[:3:-1]):
        assert torch.equal(checkpoint.read_experts(checkpoint.layers[0], experts, "cpu").l2_weights[0], layer.l2[0][:4])


@pytest.mark.parametrize("value", [True, torch.tensor(True), 2.0, np.float32(2), torch.tensor(2.0), "2"], ids=repr)
def test_other_numbers_are_not(value):
    with pytest.raises(ValueError, match=r"^num_topk is"):
        megamoe.get_symm_buffer_for_mega_moe(None, 8, 64, value, 256, 128, "cpu")


@pytest.mark.parametrize("options", [{}, CHUNKED], ids=["symmetric", "collective"])
def test_a_buffer_made_in_inference_mode_is_filled_outside_it(device, options):
    layer = Layer(device)
    with torch.inference_mode():
        buffers = layer.buffer(5, **options), layer.ranks(1, 5).buffers[0]
    x, ids, weights = inputs = layer.inputs(5)
    for buffer in buffers:
        places, y = (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights), torch.empty_like(x)
        for place, source in zip(places, (*megamoe.quantize_fp8(x), ids, weights), strict=True):
            place.copy_(source)
        megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, **layer.options)
        assert_same_bits(y, layer.expected(inputs))


WITHOUT_ROOM_FOR_THREADS = """
import pathlib, resource, megamoe, pytest, torch
from layers import Layer
layer = Layer(torch.device("cpu"))
inputs = layer.inputs(8)
buffers = {function: layer.buffer(8, num_sms=256) for function in (megamoe.moe, megamoe.unfused.moe)}
size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (64 << 20),) * 2)
for function, buffer in buffers.items():
    with pytest.raises(RuntimeError, match="could not start a thread.*num_sms"):
        layer.call(inputs, buffer, function)
"""


@pytest.mark.slow
def test_a_thread_that_cannot_start_is_an_exception():
    subprocess.run([sys.executable, "-c", WITHOUT_ROOM_FOR_THREADS], cwd=Path(__file__).parent, check=True)
