"""Ranks that call or move different layers all get an error."""

from functools import partial

import megamoe
import pytest
import torch
import torch.distributed as dist
from checkpoints import NUMBERS, tensors_of, write
from layers import PATHS, Layer, assert_same_bits
from megamoe.bench.models import Storage, Variant
from megamoe.checkpoint import Checkpoint
from processes import exit_codes

SWAPPED = [4, 5, 2, 3, 0, 1, 6, 7]


def assert_all_fail(ranks, step, message):
    outputs = {}
    with pytest.raises(megamoe.CallFailedError, match=message):
        ranks.run(lambda buffer: outputs.update({buffer.rank: step(buffer)}))
    for buffer in ranks.buffers:
        with pytest.raises(megamoe.CallFailedError, match=message):
            buffer.check()
    assert all(y.isnan().all() for y in outputs.values())  # On the CPU an unfused call raises before it has any.


@pytest.mark.parametrize("function", PATHS)
@pytest.mark.parametrize(("odd_rank", "odd_tag"), [(0, 8), (2, 7 + 2**32), (3, -7)])
def test_a_tag_that_differs_fails_on_every_rank(device, function, odd_rank, odd_tag):
    layer = Layer(device)
    inputs = [layer.inputs(count) for count in (3, 5, 0, 9)]
    with layer.ranks(4, 9) as ranks:
        assert_same_bits(layer.run(ranks, inputs, function, tag=odd_tag)[1], layer.expected(inputs[1]))
        tags = [odd_tag if rank == odd_rank else 7 for rank in range(4)]
        assert_all_fail(
            ranks, lambda own: layer.call(inputs[own.rank], own, function, tag=tags[own.rank]), f"tag={odd_tag}"
        )


@pytest.mark.parametrize("tag", [2**63, 1.0, "first", [1], True])
def test_a_bad_tag(tag):
    layer = Layer(torch.device("cpu"))
    with layer.buffer(2) as buffer, pytest.raises(ValueError, match=r"^tag is .*; use an integer"):
        layer.call(layer.inputs(2), buffer, tag=tag)


def test_layers_need_no_tag_to_be_told_apart(device):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.ranks(2, 4) as ranks:
        modules = [[layer.module(buffer) for _ in range(2)] for buffer in ranks.buffers]
        assert_all_fail(ranks, lambda buffer: modules[buffer.rank][buffer.rank](*inputs), "MegaMoE number 2 of those")


def test_tags_let_ranks_make_their_layers_in_any_order(device):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.ranks(2, 4) as ranks:
        modules = [[layer.module(buffer) for _ in range(2)][buffer.rank] for buffer in ranks.buffers]
        for module in modules:
            module.tag = 3
        for y in ranks.run(lambda buffer: modules[buffer.rank](*inputs)):
            assert_same_bits(y, layer.expected(inputs))


def test_a_layer_that_only_one_rank_made_confuses_nothing(device):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.ranks(2, 4) as ranks:
        layer.module(ranks.buffers[0])
        modules = [layer.module(buffer) for buffer in ranks.buffers]
        for y in ranks.run(lambda buffer: modules[buffer.rank](*inputs)):
            assert_same_bits(y, layer.expected(inputs))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("placement", SWAPPED, "placement differs between rank 1 and rank 0"),
        ("placement", [0] * 8, "placement on rank 1 leaves out an expert"),
        ("placement", [0, 1, 2, 3, 4, 5, 6, -(2**40)], "placement on rank 1 leaves out an expert"),
        ("slots", [0, 8], "rank 1 holds another rank's state"),
    ],
)
def test_state_that_was_overwritten_on_one_rank(device, name, values, message):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.ranks(2, 4) as ranks:
        modules = [layer.module(buffer, range(8)) for buffer in ranks.buffers]
        modules[1].state_dict()[name].copy_(torch.tensor(values))
        assert_all_fail(ranks, lambda buffer: modules[buffer.rank](*inputs), message)


def disagree(rank, device, folder):
    layer, group = Layer(device), dist.group.WORLD
    for tokens, capacity in ((3, 4), (3, 20), (20 * rank + 3, 23)):
        for function in (megamoe.moe, megamoe.unfused.moe):
            with layer.buffer(capacity, group, transport="collective", decode_tokens=4, timeout_s=60) as buffer:
                inputs = layer.inputs(tokens)
                assert_same_bits(layer.call(inputs, buffer, function, tag=9), layer.expected(inputs))
                y = torch.zeros_like(inputs.x)
                with pytest.raises(megamoe.CallFailedError, match="rank 1 called with tag=1 and rank 0 with tag=0"):
                    layer.call(inputs, buffer, function, tag=rank, out=y)
                    buffer.check()
                assert y.isnan().all()

    with layer.buffer(4, group, timeout_s=60) as buffer:
        loaded = list(Checkpoint(folder).load(buffer, placement=range(8), progress=False).values())
        made = [layer.module(buffer, range(8)) for _ in range(2)]
        others = Layer(device, storage=Storage("block_fp8")), Layer(device, variant=Variant(biases=True))
        unlike = [[layer, other][rank].module(buffer, range(8)) for other in others]
        for module in (loaded[rank], made[rank], *unlike):
            before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
            with pytest.raises(ValueError, match=r"^the layer.* differs between rank 0 and rank 1"):
                module.move_experts(SWAPPED)
            assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())

        replace = partial(made[0].replace_expert, 0, "down")  # Only rank 0 holds it.
        for weights in (torch.zeros(128, 256), torch.full((256, 128), torch.nan), "weights"):
            with pytest.raises((TypeError, ValueError), match=r"^weights"):
                replace(weights)

        with pytest.raises(megamoe.CallFailedError, match=r"rank 1 called with tag=\d+ \('layers\.\d+\.ffn"):
            loaded[rank](*layer.inputs(4))
            buffer.check()


@pytest.mark.slow
def test_ranks_in_processes(device, tmp_path):
    write(tmp_path, tensors_of([Layer(torch.device("cpu"))] * len(NUMBERS)))
    assert exit_codes(disagree, 2, tmp_path, device, tmp_path) == [0, 0]
