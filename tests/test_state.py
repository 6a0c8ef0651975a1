"""A layer's state under tools that copy it, discard it, or take it to be the same on every rank."""

import copy

import megamoe
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layers import Layer, assert_same_bits
from megamoe.bench.models import Storage, Variant
from megamoe.integrations.transformers import convert
from models import build
from processes import exit_codes
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn.parallel import DistributedDataParallel

BACKWARDS = list(range(7, -1, -1))


def test_state_that_is_copied_in_place_takes_effect(device):
    layer = Layer(device)
    inputs = layer.inputs(8)
    with layer.buffer(8, num_slots=10) as buffer:
        source = layer.module(buffer, [*BACKWARDS, 2, 2])
        target = megamoe.MegaMoE(buffer, placement=[*range(8), 0, 1], **layer.options)
        target(*inputs)
        for name, tensor in target.state_dict().items():
            tensor.copy_(source.state_dict()[name])
        assert_same_bits(target(*inputs), layer.expected(inputs))


@pytest.mark.parametrize("way", ["to_empty", "meta", "assign"])
def test_a_layer_is_discarded_and_loaded_again(device, way):
    layer = Layer(device)
    inputs = layer.inputs(9)
    with layer.buffer(9) as buffer:
        module = layer.module(buffer, BACKWARDS)
        state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        if way != "to_empty":
            module.to("meta")
        if way != "assign":
            module.to_empty(device=device)
            assert module.slots.tolist() == [0, 8] and not module.recv_stats.any()
            for tensor in module.buffers():
                tensor.fill_(3)
        module.load_state_dict(state, assign=way == "assign")
        assert_same_bits(module(*inputs), layer.expected(inputs))
        assert module.recv_stats.sum() == 18


@pytest.mark.parametrize("encoding", ["mxfp4", "block_fp8"])
def test_an_empty_layer_takes_a_shared_expert_from_its_state(device, encoding):
    layer = Layer(device)
    layer.share(encoding, 256)
    inputs = layer.inputs(5)
    with layer.buffer(5, num_shared_experts=2) as buffer, layer.buffer(5) as narrow:
        state = {name: tensor.cpu() for name, tensor in layer.module(buffer).state_dict().items()}
        empty, refused = (megamoe.MegaMoE(each, activation_clamp=10.0) for each in (buffer, narrow))
        empty.load_state_dict(state)
        assert_same_bits(empty(*inputs), layer.call(inputs, buffer))
        with pytest.raises(ValueError, match="num_shared_experts=2"):
            refused.load_state_dict(state)
        assert refused.shared_l1_weights is None and not refused.l1_blocks.any()


def full_layer(device):
    return Layer(device, variant=Variant(activation_clamp=None, biases=True), storage=Storage(shared="mxfp4"))


def empty_model(buffer, shared=128):
    biases = {f"l{n}_bias": torch.zeros(buffer.num_local_experts, 256, device=buffer.device) for n in (1, 2)}
    return torch.nn.Sequential(megamoe.MegaMoE(buffer, placement=range(8), shared_intermediate_hidden=shared, **biases))


def use_distributed_checkpoints(rank, device, folder):
    layer = full_layer(device)
    inputs = layer.inputs(6)
    buffer = layer.buffer(6, dist.group.WORLD, timeout_s=60)
    saved = torch.nn.Sequential(layer.module(buffer, BACKWARDS))
    dcp.save(megamoe.sharded_state_dict(saved), checkpoint_id=folder / "sharded")
    model = empty_model(buffer)
    dcp.load(state := megamoe.sharded_state_dict(model), checkpoint_id=folder / "sharded")
    model.load_state_dict(state)
    assert_same_bits(model[0](*inputs), layer.expected(inputs))

    with pytest.raises(dcp.CheckpointException, match="layer_with_l1_bias_and_l2_bias_and_placement"):
        dcp.load(megamoe.sharded_state_dict(empty_model(buffer, shared=None)), checkpoint_id=folder / "sharded")

    with layer.buffer(6) as alone, pytest.raises(ValueError, match="placement on rank 1 differs"):
        megamoe.sharded_state_dict(layer.module(alone, BACKWARDS if rank else range(8)))

    dcp.save(saved.state_dict(), checkpoint_id=folder / "plain")
    dcp.load(state := model.state_dict(), checkpoint_id=folder / "plain")
    with pytest.raises(ValueError, match=r"megamoe\.sharded_state_dict"):
        model.load_state_dict(state)
    with pytest.raises(megamoe.CallFailedError, match=r"megamoe\.sharded_state_dict"):
        model[0](*inputs)
        buffer.check()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints(device, tmp_path):
    assert exit_codes(use_distributed_checkpoints, 2, tmp_path, device, tmp_path) == [0, 0]
    layer = full_layer(device)
    inputs = layer.inputs(6)
    with layer.buffer(6) as buffer:
        model = empty_model(buffer)
        dcp.load(megamoe.sharded_state_dict(model), checkpoint_id=tmp_path / "sharded")
        assert_same_bits(model[0](*inputs), layer.expected(inputs))

    dcp_to_torch_save(tmp_path / "sharded", tmp_path / "joined.pt")
    with layer.ranks(4, 6) as ranks:
        models = [empty_model(buffer) for buffer in ranks.buffers]
        for model in models:
            model.load_state_dict(torch.load(tmp_path / "joined.pt"))
        assert_same_bits(ranks.run(lambda buffer: models[buffer.rank][0](*inputs))[3], layer.expected(inputs))


def wrap_a_converted_model(rank, device, folder):
    tokens = torch.arange(3 + rank, 12 + rank, device=device)[None]
    alone, model, fresh = (build("qwen3_moe", device) for _ in range(3))
    convert(alone)
    convert(model, dist.group.WORLD, timeout_s=60)
    with torch.no_grad():
        expected = alone(tokens).logits
        assert torch.equal(DistributedDataParallel(model)(tokens).logits, expected)

        dcp.save(megamoe.sharded_state_dict(model), checkpoint_id=folder / "saved")
        for layer in convert(fresh, dist.group.WORLD, timeout_s=60).layers.values():
            layer.l1_blocks.zero_()
        dcp.load(state := megamoe.sharded_state_dict(fresh), checkpoint_id=folder / "saved")
        fresh.load_state_dict(state)
        assert torch.equal(fresh(tokens).logits, expected)


@pytest.mark.slow
def test_a_converted_model_keeps_each_ranks_experts(device, tmp_path):
    assert exit_codes(wrap_a_converted_model, 2, tmp_path, device, tmp_path) == [0, 0]


def replicate_over_other_ranks(rank):
    experts, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    layer = Layer(torch.device("cpu"))
    inputs = layer.inputs(4)
    module = layer.module(layer.buffer(4, experts))
    module.router = torch.nn.Linear(4, 4)
    if rank >= 2:
        module.l1_blocks.zero_()
    with torch.no_grad():
        for group in (replicas, None):
            assert_same_bits(DistributedDataParallel(module, process_group=group)(*inputs), layer.expected(inputs))


@pytest.mark.slow
def test_data_parallel_copies_experts_only_between_ranks_that_hold_the_same(tmp_path):
    assert exit_codes(replicate_over_other_ranks, 4, tmp_path) == [0] * 4


def test_a_copy_made_in_inference_mode_loads_its_own_state(device):
    layer = Layer(device)
    inputs = layer.inputs(4)
    with layer.buffer(4) as buffer, torch.inference_mode():
        module = copy.deepcopy(layer.module(buffer))
        module.load_state_dict(module.state_dict())
        assert_same_bits(module(*inputs), layer.expected(inputs))
