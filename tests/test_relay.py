"""transport="nvshmem" across nodes. On the CPU a stand-in for NVSHMEM delays and reorders the traffic."""

import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import PATHS, Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import Storage
from megamoe.formats.table import ENCODINGS
from megamoe.transports import nvshmem, relay, topology
from megamoe.transports.config import BufferConfig
from processes import exit_codes

CPU = torch.device("cpu")


def assert_like_one_rank(layer, ranks, inputs, function=megamoe.moe):
    for buffer in ranks.buffers:
        testing.dirty_buffer(buffer)
    for y, own in zip(layer.run(ranks, inputs, function), inputs, strict=True):
        assert_same_bits(y, layer.expected(own))


@pytest.mark.parametrize("function", PATHS)
@pytest.mark.parametrize(("nodes", "per_node"), [(2, 1), (2, 2), (2, 4), (4, 2), (8, 1)])
def test_nodes_give_the_bits_of_one_rank(nodes, per_node, function):
    layer, num_ranks = Layer(CPU, experts=16, topk=3), nodes * per_node
    with layer.ranks(num_ranks, 20, ranks_per_node=per_node) as ranks:
        for buffer in ranks.buffers:
            testing.wrap_call_numbers_after(buffer, 2)
        for counts in ([20, 7, 1], [0, 9], [0]):
            inputs = [layer.inputs(count, 0.2) for count in itertools.islice(itertools.cycle(counts), num_ranks)]
            assert_like_one_rank(layer, ranks, inputs, function)


@pytest.mark.parametrize("shared", [None, "block_fp8", "bf16"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_beside_a_shared_expert_of_either_token_type(encoding, shared):
    layer = Layer(CPU, hidden=320, storage=Storage(encoding, shared))
    with layer.ranks(4, 9, ranks_per_node=2) as ranks:
        assert_like_one_rank(layer, ranks, [layer.inputs(count) for count in (9, 0, 4, 9)])


@pytest.mark.parametrize("shared", [None, "mxfp4"])
@pytest.mark.parametrize("experts", [[7], [4, 5, 6, 7]])
def test_calls_that_go_round_the_ring_with_every_token_on_the_other_node(experts, shared):
    layer = Layer(CPU, hidden=128, storage=Storage("mxfp4", shared))
    with layer.ranks(4, 200, ranks_per_node=2, ring_rows=256) as ranks:
        for _ in range(2):
            inputs = [layer.inputs(200) for _ in range(4)]
            inputs = [each._replace(topk_idx=torch.tensor(experts)[each.topk_idx % len(experts)]) for each in inputs]
            assert_like_one_rank(layer, ranks, inputs)


@pytest.mark.parametrize("function", PATHS)
@pytest.mark.parametrize("local_experts", [1, 3, 16, 17, 40])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_batches_that_cross_in_phases_beside_one_that_does_not(local_experts, id_dtype, function):
    layer, large = Layer(CPU, experts=4 * local_experts, topk=3, hidden=128), relay.MOST_TOKENS_IN_ONE_PHASE + 1
    with layer.ranks(4, large, ranks_per_node=2) as ranks:
        for counts in ([large, 0, large, 5], [3, large, 0, large]):
            inputs = [layer.inputs(count, 0.2) for count in counts]
            inputs = [each._replace(topk_idx=each.topk_idx.to(id_dtype)) for each in inputs]
            assert_like_one_rank(layer, ranks, inputs, function)


def test_a_large_batch_signals_each_of_its_six_phases():
    layer, most, sent = Layer(CPU, experts=34), relay.MOST_TOKENS_IN_ONE_PHASE, []
    with layer.ranks(2, most + 1, ranks_per_node=1) as ranks:
        for count in (most, most + 1):
            inputs = layer.inputs(count)
            layer.run(ranks, [inputs._replace(topk_idx=torch.full_like(inputs.topk_idx, -1))] * 2)
            sent.append(ranks.buffers[0].count_bytes_sent() - sum(sent))
    assert sent[1] - sent[0] == 5 * (relay.ON_THREADS.num_teams - 1) * 8


@pytest.mark.parametrize("carriage", [relay.OVER_A_NETWORK, relay.BY_COPYING], ids=["network", "copying"])
def test_the_teams_and_pieces_that_a_gpu_has(monkeypatch, carriage):
    monkeypatch.setattr(relay, "ON_THREADS", carriage)
    layer = Layer(CPU, hidden=2112, intermediate=64, storage=Storage("bf16", None))
    with layer.ranks(2, 70, ranks_per_node=1) as ranks:
        for counts in ([70, 1], [0, 33]):
            assert_like_one_rank(layer, ranks, [layer.inputs(count, 0.2) for count in counts])


@pytest.mark.parametrize("num_tokens", [128, 300])
def test_a_token_crosses_once_for_each_node_that_needs_it(num_tokens):
    layer = Layer(CPU, experts=32, topk=6, hidden=1024, intermediate=64)
    inputs = [layer.inputs(num_tokens) for _ in range(8)]
    with layer.ranks(8, 512, ranks_per_node=2) as ranks:
        layer.run(ranks, inputs)
        sent = sum(buffer.count_bytes_sent() for buffer in ranks.buffers)
    needed = 0
    for rank, node in itertools.product(range(8), range(4)):
        goes_there = (inputs[rank].topk_idx // 8 == node) & (node != rank // 2)
        needed += layer.hidden * int(goes_there.any(1).sum() + 2 * goes_there.sum())
    assert needed < sent < 1.02 * needed


def test_memory_for_v4_pro_on_32_ranks():
    config = BufferConfig(32, 384, 8192, 6, 7168, 3072, "ue8m0", None, ranks_per_node=8)
    assert (config.relay_layout().num_bytes + config.layout().scratch_bytes) / 2**30 < 4


@pytest.mark.parametrize("function", PATHS)
def test_a_rank_that_never_calls_is_named(function):
    layer, inputs, outputs = Layer(CPU), Layer(CPU).inputs(5), {}

    def step(buffer):
        if buffer.rank != 3:
            with pytest.raises(megamoe.CallFailedError) as error:
                outputs[buffer.rank] = layer.call(inputs, buffer, function)
                buffer.check()
            errors.append(str(error.value))

    errors = []
    with layer.ranks(4, 5, ranks_per_node=2, timeout_s=0.5) as ranks, pytest.raises(megamoe.CallFailedError):
        ranks.run(step)
    assert len(errors) == 3 and all(y.isnan().all() for y in outputs.values())
    assert any("ran out of time" in error and ("of rank 3" in error or "of rank 1" in error) for error in errors)


def test_one_rank_giving_up_spares_the_other_nodes_their_timeouts():
    layer = Layer(CPU)
    with layer.ranks(4, 5, ranks_per_node=1, timeout_s=120) as ranks:
        with megamoe._runtime.waiting.cancelling([ranks.buffers[0].native()]), pytest.raises(megamoe.CallFailedError):
            ranks.run(lambda buffer: buffer.rank == 3 or layer.call(layer.inputs(5), buffer))
        with pytest.raises(megamoe.CallFailedError, match="rank 2 heard that rank 0 had given up"):
            ranks.buffers[2].check()


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [({"tag": 5}, "rank 3 called with"), ({"function": megamoe.unfused.moe}, "another kind of call|had given up")],
)
def test_ranks_on_different_nodes_must_make_the_same_call(odd_one, message):
    layer, inputs = Layer(CPU), Layer(CPU).inputs(5)
    with layer.ranks(4, 5, ranks_per_node=2) as ranks:
        with pytest.raises(megamoe.CallFailedError):
            ranks.run(lambda buffer: layer.call(inputs, buffer, **odd_one if buffer.rank == 3 else {}))
        with pytest.raises(megamoe.CallFailedError, match=f"{message}|interrupted"):
            ranks.buffers[0].check()


def test_what_is_refused():
    layer = Layer(CPU)
    for value, message in ((3, "use a divisor of the 4 ranks"), (0, "ranks_per_node is 0; use an integer from 1 to 4")):
        with pytest.raises(ValueError, match=message):
            layer.ranks(4, 5, ranks_per_node=value)
    with layer.ranks(2, 5, ranks_per_node=1) as ranks, pytest.raises(ValueError, match="and not their steps"):
        megamoe.unfused.dispatch(*layer.inputs(5), ranks.buffers[0])
    with layer.buffer(5) as buffer, pytest.raises(ValueError, match="the buffer has no relay"):
        buffer.count_bytes_sent()


@pytest.mark.parametrize(
    ("hosts", "result"), [("aabb", 2), ("abc", 1), ("aab", r"runs of \[2, 1\]"), ("abab", 1), ("abba", "runs of")]
)
def test_nodes_are_found_from_the_hosts(hosts, result):
    places = [topology.Place(host, "", f"gpu{rank}") for rank, host in enumerate(hosts)]
    if isinstance(result, int):
        assert topology.count_per_node(places) == result
    else:
        with pytest.raises(RuntimeError, match=result):
            topology.count_per_node(places)


def in_processes(rank, device, per_node):
    if per_node == 4:
        relay.BY_COPYING = relay.OVER_A_NETWORK  # On one GPU every PE is mapped, so that would never run.
    layer, group = Layer(device, experts=72, storage=Storage("mxfp4", "block_fp8")), dist.group.WORLD
    layer.generator.manual_seed(rank)
    with pytest.raises(ValueError, match="transport='symmetric' stays within a node"):
        layer.buffer(5, group, transport="symmetric", ranks_per_node=per_node)
    with layer.buffer(5, group, ranks_per_node=per_node) as buffer:
        assert buffer.transport == "collective"
    batches = [layer.inputs(count) for count in (300, rank % 2 * 7, 300)]
    batches[2].topk_idx.fill_(71)
    expected = [layer.expected(inputs) for inputs in batches]
    options = {"transport": "nvshmem", "ranks_per_node": per_node, "ring_rows": 256, "timeout_s": 60}
    with layer.buffer(300, group, **options) as buffer:
        for inputs, y in zip(batches, expected, strict=True):
            for function in (megamoe.moe, megamoe.unfused.moe):
                assert_same_bits(layer.call(inputs, buffer, function), y)
        if device.type == "cuda":
            graph, held = torch.cuda.CUDAGraph(), testing.Inputs(*(part.clone() for part in batches[0]))
            with torch.cuda.graph(graph):
                replayed = layer.call(held, buffer)
            for index in (0, 2, 0):
                for part, new in zip(held, batches[index], strict=True):
                    part.copy_(new)
                graph.replay()
                assert_same_bits(replayed, expected[index])
            with megamoe.record_timeline(buffer) as timeline:
                layer.call(batches[0], buffer)
            assert len({span.block for span in timeline.spans()}) == buffer.num_sms - buffer.workspace.relay_sms
        assert buffer.count_bytes_sent() > 0

    with layer.buffer(300, group, **options | {"timeout_s": 2}) as buffer:
        dist.barrier()
        if rank == 1:
            time.sleep(0 if device.type == "cpu" else 20)  # On one GPU, its memory must outlive the others' puts.
            os._exit(0)
        assert layer.call(batches[0], buffer).isnan().all()
        with pytest.raises(megamoe.CallFailedError, match=r"ran out of time|had given up"):
            buffer.check()
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize("per_node", [2, 4])
def test_two_nodes_of_processes(device, tmp_path, per_node):
    if device.type == "cuda" and (reason := nvshmem.why_no_relay()):
        pytest.skip(reason)
    assert exit_codes(in_processes, 2 * per_node, tmp_path, device, per_node, limit_s=400) == [0] * 2 * per_node


@pytest.mark.slow
def test_the_harness_takes_nodes():
    flags = "--device cpu --num-processes 2 --transport nvshmem --ranks-per-node 1 --num-tokens 9 --json"
    result = subprocess.run([sys.executable, "-m", "megamoe", "bench", *flags.split()], capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert (report["transport"], report["checks"]["status"]) == ("nvshmem", "passed")
    assert "over a stand-in for NVSHMEM" in result.stderr


@pytest.mark.slow
def test_the_benchmark_of_a_rank_that_sends_to_itself(device):
    if device.type == "cuda" and (reason := nvshmem.why_no_relay()):
        pytest.skip(reason)
    script = Path(__file__).parents[1] / "benchmarks/relay.py"
    flags = f"--device {device.type} --model granite-1b --tokens 3 --repeats 1"
    result = subprocess.run([sys.executable, script, *flags.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert 1 < float(result.stdout.split()[-1]) < 1.1
