"""MegaMoE: its state, and batches in chunks."""

import copy
import pickle
from pathlib import Path

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import CLAMP, Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import Variant
from processes import exit_codes
from safetensors.torch import load_file, save_file

CPU = torch.device("cpu")


def test_layers_share_one_buffer(device):
    layers = [Layer(device, seed=seed) for seed in range(3)]
    inputs = layers[0].inputs(20)
    with layers[0].buffer(32) as buffer:
        model = torch.nn.ModuleList(layer.module(buffer) for layer in layers)
        for module, layer in zip(copy.deepcopy(model), layers, strict=True):
            assert module.buffer is buffer
            assert_same_bits(module(*inputs), layer.expected(inputs))
            assert module.recv_stats.tolist() == inputs.topk_idx.flatten().bincount(minlength=8).tolist()
        assert "8 of 8 experts" in repr(model)
        with pytest.raises(TypeError, match="save its state_dict"):
            pickle.dumps(model)


@pytest.mark.parametrize("placement", [None, [7, 6, 5, 4, 3, 2, 1, 0, 0, 6]])
def test_the_state_round_trips_in_place(device, placement, tmp_path):
    layer = Layer(device)
    inputs = layer.inputs(20)
    with layer.buffer(32, num_slots=len(placement or range(8))) as buffer:
        save_file(torch.nn.Sequential(layer.module(buffer, placement)).state_dict(), tmp_path / "state")
        module = megamoe.MegaMoE(buffer, activation_clamp=CLAMP, placement=placement and sorted(placement))
        assert not module(*inputs).any()
        addresses = [tensor.data_ptr() for tensor in module.buffers()]
        torch.nn.Sequential(module).load_state_dict(load_file(tmp_path / "state"))
        assert [tensor.data_ptr() for tensor in module.buffers()] == addresses
        assert module.local_experts() == (placement or list(range(8)))
        assert_same_bits(module(*inputs), layer.expected(inputs))


def test_a_stored_state_still_opens():
    stored = load_file(Path(__file__).parent / "data/module_state_1.safetensors")
    x, ids, weights, expected = (stored.pop(name) for name in ("x", "topk_idx", "topk_weights", "reference"))
    with megamoe.get_symm_buffer_for_mega_moe(None, 2, 4, 1, 192, 64, "cpu") as buffer:
        module = megamoe.MegaMoE(buffer, placement=[0, 1], l1_bias=torch.zeros(2, 128), l2_bias=torch.zeros(2, 192))
        module.load_state_dict(stored)
        assert module.local_experts() == [1, 0]
        assert testing.relative_error(module(x, ids, weights), expected) <= testing.REFERENCE_LIMIT


def test_a_state_that_means_something_else_is_refused_whole():
    layer = Layer(CPU)
    with layer.ranks(2, 8) as ranks:
        module, state = layer.module(ranks.buffers[0]), Layer(CPU, seed=1).module(ranks.buffers[0]).state_dict()
        before = copy.deepcopy(module.state_dict())
        for wrong, message in [
            (layer.module(ranks.buffers[1]).state_dict(), "starts at slot 4 of 8, but this rank starts at 0"),
            (state | {"placement": torch.arange(8)}, "only one of the state and the layer has placement"),
            (state | {"l2_row_scales": state["l2_row_scales"].half()}, "keep them torch.uint8 and torch.float32"),
            (state | {"l2_row_scales": state["l2_row_scales"].repeat(1, 2, 1, 1)}, "packed format 2"),
            (state | {"l2_blocks": state["l1_blocks"], "l2_row_scales": state["l1_row_scales"]}, "the layer needs"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                module.load_state_dict(wrong)
            torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_state_with_biases_and_a_half_block():
    layer = Layer(CPU, hidden=192, variant=Variant(biases=True))
    inputs = layer.inputs(5)
    with layer.buffer(8) as buffer:
        state = layer.module(buffer).state_dict()
        with pytest.raises(ValueError, match="only one of the state and the layer has l1_bias"):
            megamoe.MegaMoE(buffer).load_state_dict(state)
        zeros = {name: torch.zeros_like(state[name]) for name in ("l1_bias", "l2_bias")}
        module = megamoe.MegaMoE(buffer, activation_clamp=CLAMP, **zeros)
        module.load_state_dict(state)
        assert_same_bits(module(*inputs), layer.expected(inputs))


def test_casting_a_model_leaves_the_weights_alone(device):
    layer = Layer(device, variant=Variant(biases=True))
    inputs = layer.inputs(5)
    with layer.buffer(8) as buffer:
        module = layer.module(buffer).half().to("cpu").to(device, torch.bfloat16)
        assert_same_bits(module(*inputs), layer.expected(inputs))


def test_bad_arguments():
    layer = Layer(CPU)
    with layer.buffer(8) as buffer:
        for arguments, options, message in [
            ((layer.l1,), {}, "pass both, or neither"),
            ((layer.l2, layer.l1), {}, "pass l1 before l2"),
            ((layer.w1, layer.w2), {}, "it is not packed"),
            ((), {"activation": "gelu"}, "activation is 'gelu'"),
            ((), {"placement": [0, 1]}, "placement has 2 slots"),
            ((), {"placement": [0, 2] * 4}, "no slot for expert 1"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                megamoe.MegaMoE(buffer, *arguments, **options)
        module, inputs = layer.module(buffer), layer.inputs(20)
        with pytest.raises(ValueError, match="max_tokens is 19"):
            module.forward_in_chunks(*inputs, max_tokens=19)
        with pytest.raises(ValueError, match=r"topk_idx has shape \[19, 2\]"):
            module.forward_in_chunks(inputs.x, inputs.topk_idx[:19], inputs.topk_weights)
        assert not module.recv_stats.any()


@pytest.mark.parametrize("tokens", [0, 16, 17, 50])
def test_chunks_have_the_bits_of_one_call(device, tokens):
    layer = Layer(device)
    x, ids, weights = inputs = layer.inputs(tokens)
    with layer.buffer(16) as buffer:
        for values in (x, megamoe.quantize_fp8(x)):
            assert_same_bits(layer.module(buffer).forward_in_chunks(values, ids, weights), layer.expected(inputs))


def test_ranks_that_are_told_the_largest_batch_need_no_group(device):
    layer = Layer(device)
    inputs = [layer.inputs(tokens) for tokens in (50, 0, 3, 16)]
    with layer.ranks(4, 16) as ranks:
        modules = [layer.module(buffer) for buffer in ranks.buffers]
        with pytest.raises(ValueError, match="or pass max_tokens"):
            modules[0].forward_in_chunks(*inputs[0])
        outputs = ranks.run(lambda buffer: modules[buffer.rank].forward_in_chunks(*inputs[buffer.rank], max_tokens=50))
    for y, part in zip(outputs, inputs, strict=True):
        assert_same_bits(y, layer.expected(part))


@torch.inference_mode()
def agree_on_chunks(rank, device):
    layer = Layer(device)
    with layer.buffer(16, dist.group.WORLD, timeout_s=60) as buffer:
        module = layer.module(buffer)
        for sizes in [(50, 0), (3, 33), (0, 0), (16, 5)]:
            inputs = [layer.inputs(tokens) for tokens in sizes][rank]
            assert_same_bits(module.forward_in_chunks(*inputs), layer.expected(inputs))
        assert module.gather_loads().sum() == 107 * layer.topk
        buffer.check()


@pytest.mark.slow
def test_processes_agree_on_the_number_of_calls(device, tmp_path):
    assert exit_codes(agree_on_chunks, 2, tmp_path, device) == [0, 0]
