"""Changing experts while serving: replacing, mapping, proposing and moving."""

from collections import Counter

import megamoe
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from layers import Layer, assert_same_bits
from megamoe.bench.models import Variant
from processes import exit_codes

CPU = torch.device("cpu")


def rows_of(layer, projection):
    middle = layer.intermediate
    return {"gate": slice(middle), "up": slice(middle, None)}.get(projection, slice(None))


def take_projection(layer, donor, expert, projection):
    """Gives `layer` one projection of `donor` by packing everything again, and returns that projection."""
    rows = rows_of(layer, projection)
    ours, theirs = (layer.w2, donor.w2) if projection == "down" else (layer.w1, donor.w1)
    for target, source in zip(ours, theirs, strict=True):
        target[expert, rows] = source[expert, rows]
    layer.set_weights(layer.w1, layer.w2)
    return tuple(part[expert, rows] for part in theirs)


@pytest.mark.parametrize("projection", ["gate", "up", "gate_up", "down"])
def test_replacing_a_projection_equals_packing_again(device, projection):
    layer = Layer(device, hidden=192, intermediate=320)
    packed = layer.l1, layer.l2
    weights = take_projection(layer, Layer(device, hidden=192, intermediate=320, seed=1), 5, projection)
    megamoe.replace_expert(*packed, 5, projection, tuple(part.cpu() for part in weights))
    for got, expected in zip((*packed[0], *packed[1]), (*layer.l1, *layer.l2), strict=True):
        assert_same_bits(got, expected)


def test_floating_weights_are_rounded_and_reach_every_replica(device, generator):
    layer = Layer(device)
    inputs = layer.inputs(40)
    with layer.buffer(40, num_slots=10) as buffer:
        module = layer.module(buffer, [*range(8), 2, 2])
        trained = torch.randn(256, 128, device=device, generator=generator).bfloat16().requires_grad_()
        module.replace_expert(2, "down", trained)
        for target, source in zip(layer.w2, megamoe.quantize_mxfp4(trained[None]), strict=True):
            target[2] = source[0]
        layer.set_weights(layer.w1, layer.w2)
        assert_same_bits(module(*inputs), layer.expected(inputs))


@pytest.mark.parametrize("projection", ["gate", "up", "gate_up", "down"])
def test_a_bias_is_replaced_with_its_projection(device, projection):
    layer, donor = (Layer(device, seed=seed, variant=Variant(biases=True)) for seed in range(2))
    name, rows, inputs = "l2_bias" if projection == "down" else "l1_bias", rows_of(layer, projection), layer.inputs(40)
    with layer.buffer(40) as buffer:
        module, weights = layer.module(buffer), take_projection(layer, donor, 5, projection)
        with pytest.raises(ValueError, match=r"bias has shape \[3\]"):
            module.replace_expert(5, projection, weights, torch.zeros(3))
        module.replace_expert(5, projection, weights, donor.options[name][5, rows].cpu())
        layer.options[name][5, rows] = donor.options[name][5, rows]
        assert_same_bits(module(*inputs), layer.expected(inputs))


def test_a_bad_replacement_writes_nothing(device):
    layer = Layer(device)
    before = [part.clone() for part in (*layer.l1, *layer.l2)]
    codes, scales = (part[0, :128] for part in layer.w1)
    for arguments, message in [
        ((8, "gate", (codes, scales)), "local_expert is 8"),
        ((-1, "gate", (codes, scales)), "local_expert is -1"),
        ((1, "w1", (codes, scales)), "projection is 'w1'"),
        ((1, "down", (codes, scales)), r"weights codes has shape \[128, 128\]"),
        ((1, "gate", (codes, scales[:, :4])), "weights scales has shape"),
        ((1, "gate", (codes, torch.full_like(scales, 255))), "which is NaN"),
        ((1, "up", torch.full((128, 256), torch.nan)), "holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            megamoe.replace_expert(layer.l1, layer.l2, *arguments)
    with pytest.raises(ValueError, match="pass l1 before l2"):
        megamoe.replace_expert(layer.l2, layer.l1, 1, "gate", (codes, scales))
    assert all(map(torch.equal, before, (*layer.l1, *layer.l2)))


@pytest.mark.gpu
def test_a_captured_graph_sees_replacements_and_moves(gpu):
    layer, placement = Layer(gpu), [*range(8), 1, 1]
    inputs = layer.inputs(40)
    with layer.buffer(40, num_slots=10) as buffer:
        module, graph = layer.module(buffer, placement), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = module(*inputs)
        old = layer.expected(inputs)
        module.replace_expert(1, "up", take_projection(layer, Layer(gpu, seed=1), 1, "up"))
        assert not torch.equal(old, layer.expected(inputs))
        for new in (placement, [4, 4, *reversed(range(8))]):
            module.move_experts(new)
            y.fill_(torch.nan)
            graph.replay()
            assert_same_bits(y, layer.expected(inputs))
            assert module.recv_stats.all()


@pytest.mark.gpu
def test_the_map_is_one_launch(gpu):
    ids, table = torch.zeros(9, 2, dtype=torch.int64, device=gpu), megamoe.replica_table([0, 1, 0], gpu)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        megamoe.map_experts(ids, table, 2)
        torch.cuda.synchronize()
    kernels = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    assert len(kernels) == 1 and "map_experts" in kernels[0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("tokens", "topk"), [(0, 1), (12, 3), (9000, 32)])
def test_the_map_goes_round_the_replicas(device, generator, dtype, tokens, topk):
    placement = [2, 0, 1, 2, 0, 2]
    ids = torch.randint(-2, 5, (topk, tokens), device=device, generator=generator).to(dtype).T
    ids[:1] = 2**32 if dtype == torch.int64 else -(2**31)
    physical = megamoe.map_experts(ids, megamoe.replica_table(placement, device), 3, rank=1)
    replicas = {0: [1, 4], 1: [2], 2: [0, 3, 5]}
    assert physical.tolist() == [
        [replicas[expert][(token + 1) % len(replicas[expert])] if expert in replicas else -1 for expert in row]
        for token, row in enumerate(ids.tolist())
    ]


def test_a_damaged_table_is_not_followed(device):
    table = torch.tensor([0, 2**31 - 1, -5, 0, 1], dtype=torch.int32, device=device)
    assert megamoe.map_experts(torch.tensor([[0, 1]], device=device), table, 2).tolist() == [[-1, -1]]
    with pytest.raises(ValueError, match="num_logical_experts is 3"):
        megamoe.map_experts(torch.tensor([[0, 1]], device=device), table, 3)


def busiest(placement, demand, num_ranks):
    replicas = Counter(placement)
    return max(torch.tensor([demand[e] / replicas[e] for e in placement]).double().view(num_ranks, -1).sum(1))


def loads_under(placement, demand):
    return [demand[expert] / placement.count(expert) for expert in placement]


@given(data=st.data(), num_ranks=st.integers(1, 6), num_local=st.integers(1, 6))
def test_a_proposal_keeps_every_expert_and_is_never_worse(data, num_ranks, num_local):
    num_slots = num_ranks * num_local
    demand = data.draw(st.lists(st.integers(0, 1000), min_size=1, max_size=num_slots))
    current = data.draw(st.permutations([slot % len(demand) for slot in range(num_slots)]))
    proposal = megamoe.propose_placement(loads_under(current, demand), current, num_ranks)
    assert len(proposal) == num_slots and set(proposal) == set(current)
    assert proposal == current or busiest(proposal, demand, num_ranks) < busiest(current, demand, num_ranks)


@pytest.mark.parametrize("seed", range(3))
def test_a_proposal_levels_zipf_traffic_with_few_moves(seed):
    demand = (1e6 / (1 + torch.randperm(384, generator=torch.Generator().manual_seed(seed)))).tolist()
    current = [slot % 384 for slot in range(400)]
    proposal = megamoe.propose_placement(loads_under(current, demand), current, 8)
    assert busiest(proposal, demand, 8) < 1.03 * sum(demand) / 8 < busiest(current, demand, 8) / 1.3
    assert sum(old != new for old, new in zip(current, proposal, strict=True)) <= 60
    assert megamoe.propose_placement(loads_under(proposal, demand), proposal, 8) == proposal


def test_bad_arguments_of_a_proposal():
    for arguments, message in [
        (([1, 2, 3], [0, 1, 2], 2), "num_ranks is 2"),
        (([1, 2], [0, 1, 2], 1), "for each of the 3 slots"),
        (([1, -2], [0, 1], 1), "at least 0"),
        (([1, 2], [0, 1.0], 1), r"placement\[1\] is 1.0"),
    ]:
        with pytest.raises(ValueError, match=message):
            megamoe.propose_placement(*arguments)


def test_a_layer_says_why_its_experts_cannot_move():
    layer = Layer(CPU)
    with layer.buffer(8) as buffer, pytest.raises(ValueError, match=r"make it with placement=range\(8\)"):
        layer.module(buffer).rebalance()
    with layer.ranks(2, 8) as ranks, pytest.raises(ValueError, match="run the ranks as processes"):
        layer.module(ranks.buffers[0], range(8)).move_experts(range(8))


def move_between_ranks(rank, device):
    layer, placement = Layer(device, experts=7, variant=Variant(biases=True)), [*range(7), 0, 1]
    inputs = [layer.inputs(tokens) for tokens in (30, 0, 11)][rank]
    expected, shuffler = layer.expected(inputs), torch.Generator().manual_seed(0)
    with layer.buffer(32, dist.group.WORLD, num_slots=9, timeout_s=60) as buffer:
        with torch.inference_mode():
            module = layer.module(buffer, placement)
        addresses = [tensor.data_ptr() for tensor in module.buffers()]

        # Ranks that disagree, and one with a bad argument, change nothing anywhere.
        with pytest.raises(ValueError, match="placement differs between rank 0 and rank"):
            module.move_experts(placement[::-1] if rank == 1 else placement)
        with pytest.raises((ValueError, RuntimeError), match="placement has 6 logical experts"):
            module.move_experts([*range(6), 0, 0, 0] if rank == 2 else placement[::-1])
        assert module.move_experts(placement) == 0
        assert module.move_experts([1, 0, *placement[2:]]) == 2  # Nothing crosses ranks.

        for _ in range(4):
            assert_same_bits(module(*inputs), expected)
            experts = torch.cat([torch.arange(7), torch.randint(7, (2,), generator=shuffler)])
            placement = experts[torch.randperm(9, generator=shuffler)].tolist()
            with torch.inference_mode():
                assert module.move_experts(placement) > 0
            assert module.local_experts() == placement[3 * rank :][:3]
            assert torch.equal(module.l2_blocks, layer.l2[0][module.local_experts()])
        assert_same_bits(module(*inputs), expected)
        assert [tensor.data_ptr() for tensor in module.buffers()] == addresses
        buffer.check()


@pytest.mark.slow
def test_outputs_keep_their_bits_across_moves(device, tmp_path):
    assert exit_codes(move_between_ranks, 3, tmp_path, device) == [0, 0, 0]
