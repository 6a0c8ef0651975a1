"""The collective transport has the symmetric one's bits, and fails within its limit."""

import os
import signal
import time
from unittest import mock

import megamoe
import pytest
import torch
import torch.distributed as dist
from layers import PATHS, Layer, assert_same_bits, own_experts, slice_inputs
from megamoe import testing, unfused
from megamoe.bench.models import VARIANTS, Storage
from megamoe.transports.link import Link
from megamoe.transports.messages import Messages
from processes import exit_codes

SMALL = {"transport": "collective", "decode_tokens": 8, "chunk_tokens": 24}
V4 = Storage("mxfp4", "block_fp8")


def own_rows(sizes, rank):
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def check_batches(layer, buffer, inputs, all_sizes):
    expected = layer.expected(inputs)
    for sizes in all_sizes:
        rows, ids = own_rows(sizes, buffer.rank), inputs.topk_idx[: sum(sizes)].flatten()
        counts = torch.bincount(ids[(ids >= 0) & (ids < layer.experts)], minlength=layer.experts)
        for path in (megamoe.moe, unfused.moe):
            testing.dirty_buffer(buffer)
            statistics = torch.zeros(buffer.num_local_experts, dtype=torch.int32, device=layer.device)
            y = layer.call(slice_inputs(inputs, rows), buffer, path, cumulative_local_expert_recv_stats=statistics)
            assert_same_bits(y, expected[rows])
            assert statistics.tolist() == counts[own_experts(buffer)].tolist()
    buffer.check()


def awkward_inputs(layer, tokens):
    x, ids, weights = inputs = layer.inputs(tokens, masked_ratio=0.15)
    ids[1], ids[2], ids[3, 0] = 5, -1, (1 << 32) + 1  # one expert throughout, none, and one that is 1 in 32 bits
    x[2], x[4], x[5], x[6, 3] = torch.nan, 0, 1e-37, 3e30
    weights[ids < 0] = torch.nan
    ids[100:] %= 2  # These all go to the first rank.
    return inputs


def same_bits(rank, device):
    group = dist.group.WORLD
    plain = Layer(device, experts=12, topk=3)
    rich = Layer(device, 6, 4, 192, 320, variant=VARIANTS["gpt-oss-120b"], storage=V4)
    wide = [
        Layer(device, 6, 4, 192, 64, storage=Storage(*names)) for names in (("nvfp4", "row_fp8"), ("mxfp4", "bf16"))
    ]
    for layer in (plain, rich, *wide):
        with layer.buffer(70, group, timeout_s=60, **SMALL) as buffer:
            sizes = [(8, 8, 8), (0, 0, 0), (7, 0, 1), (0, 9, 2), (70, 25, 0), (70, 70, 70)]
            check_batches(layer, buffer, awkward_inputs(layer, 210), sizes)

    inputs = plain.inputs(40)
    for capacity, x_sf_format in ((5, "ue8m0"), (40, "fp32")):
        with plain.buffer(capacity, group, timeout_s=60, x_sf_format=x_sf_format, **SMALL) as buffer:
            own = slice_inputs(inputs, slice(rank, capacity))
            x, y = megamoe.quantize_fp8(own.x, x_sf_format), torch.empty_like(own.x)
            testing.fill_buffer(buffer, x, *own[1:])
            with torch.inference_mode():
                megamoe.fp8_fp4_mega_moe(y, *plain.weights_of(buffer), buffer, **plain.options)
            with plain.buffer(capacity, group, timeout_s=60) as symmetric:
                assert (symmetric.transport, buffer.transport) == ("symmetric", "collective")
                assert_same_bits(y, plain.call(own._replace(x=x), symmetric))
    messages_are_small_and_overlap(rank, plain)
    a_peer_in_a_graph(rank, plain)


def messages_are_small_and_overlap(rank, layer):
    inputs, events = layer.inputs(60), []
    inputs.topk_idx[:] = torch.tensor([0, 1, 4])  # two slots for the first rank and one for the second

    def start(link, sent, sends=(), receives=(), real=Link.start):
        kind = "results" if sent.dtype == torch.bfloat16 else "tokens"
        events.extend([(kind, list(sends))] if sends else [])
        assert not sends or kind == "results" or sent.element_size() * sent.shape[1] == 256 + 8 + 3 * 8
        arrival = real(link, sent, sends, receives)
        return lambda: (events.extend([f"await {kind}"] if sends else []), arrival())[1]

    with layer.buffer(60, dist.group.WORLD, timeout_s=60, **SMALL) as buffer, mock.patch.object(Link, "start", start):
        layer.call(inputs, buffer)
    tokens = [("tokens", [size, size, 0]) for size in (24, 24, 12)]
    results = [("results", [size * (2 - rank)] * 3) for size in (24, 24, 12)]
    assert events == [
        *(tokens[0], tokens[1], "await tokens", results[0]),
        *(tokens[2], "await tokens", results[1], "await results"),
        *("await tokens", results[2], "await results", "await results"),
    ]


def a_peer_in_a_graph(rank, layer):
    """It cannot learn that another rank has a large batch. That one fails, and leaves the others' results right."""
    inputs = layer.inputs(30 if rank == 1 else 4)
    with layer.buffer(30, dist.group.WORLD, timeout_s=60, **SMALL) as buffer:
        buffer._transport._is_captured = lambda num_tokens: rank == 2
        if rank == 1:
            with pytest.raises(megamoe.CallFailedError, match="30 tokens while rank 2 replays a CUDA graph"):
                layer.call(inputs, buffer)
        else:
            assert_same_bits(layer.call(inputs, buffer), layer.expected(inputs))


@pytest.mark.slow
def test_three_ranks_over_gloo(device, tmp_path):
    assert exit_codes(same_bits, 3, tmp_path, device) == [0, 0, 0]


@pytest.mark.parametrize("storage", [V4, Storage("bf16", "bf16")], ids=str)
def test_one_rank_and_a_module(device, storage):
    layer = Layer(device, storage=storage)
    inputs = awkward_inputs(layer, 110)
    with layer.buffer(110, **SMALL) as buffer:
        check_batches(layer, buffer, inputs, [(0,), (3,), (110,)])
        compiled = torch.compile(layer.module(buffer), fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(*inputs), layer.expected(inputs))
        with pytest.raises(ValueError, match=r"transport='collective'.*call megamoe\.moe"):
            unfused.dispatch(*inputs, buffer)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        layer.call(inputs, buffer)


@pytest.mark.parametrize("path", PATHS)
def test_a_refused_call_leaves_the_buffer_usable(device, path):
    layer = Layer(device)
    inputs = layer.inputs(12)
    with layer.buffer(12, **SMALL) as buffer:
        with pytest.raises(ValueError, match="cumulative_local_expert_recv_stats has shape"):
            layer.call(inputs, buffer, path, cumulative_local_expert_recv_stats=inputs.topk_idx[0].int())
        assert_same_bits(layer.call(inputs, buffer, path), layer.expected(inputs))


def test_memory_does_not_follow_the_capacity():
    def extra_bytes(capacity):
        with Layer(torch.device("cpu"), topk=8).buffer(capacity, **SMALL) as buffer:
            return buffer.num_bytes - len(buffer.buffer)

    assert extra_bytes(100) == extra_bytes(10_000)


def lose_a_peer(rank, device, how, tokens, backend="gloo"):
    layer, limit_s = Layer(device), 3
    inputs, group = layer.inputs(tokens), dist.new_group(backend=backend)
    expected, y = layer.expected(inputs), torch.zeros_like(inputs.x)
    with layer.buffer(tokens, group, timeout_s=60, **SMALL) as patient:
        assert_same_bits(layer.call(inputs, patient), expected)
    buffer = layer.buffer(tokens, group, timeout_s=limit_s, **SMALL)
    if rank == 1:  # Between the tokens and the results.
        leave = (
            (lambda *_: os.kill(os.getpid(), signal.SIGKILL)) if how == "killed" else lambda *_: time.sleep(4 * limit_s)
        )
        with mock.patch.object(Messages, "read", lambda *_, **__: (leave(), os._exit(0))):
            layer.call(inputs, buffer)
    began = time.monotonic()
    with pytest.raises(megamoe.CallFailedError, match=r"rank 0 .* in an all-to-all"):
        layer.call(inputs, buffer, out=y)
        buffer.check()
    assert time.monotonic() - began < 3 * limit_s and y.isnan().all()
    with pytest.raises(megamoe.CallFailedError):
        layer.call(inputs, buffer)
    buffer.destroy()
    os._exit(0)  # The default group's shutdown would wait for the peer.


@pytest.mark.parametrize(("how", "tokens"), [("killed", 60), ("stalled", 4)])
@pytest.mark.slow
def test_a_lost_peer_is_an_error(tmp_path, how, tokens):
    codes = exit_codes(lose_a_peer, 2, tmp_path, torch.device("cpu"), how, tokens)
    assert codes == [0, -signal.SIGKILL if how == "killed" else 0]


@pytest.mark.gpu
def test_a_stalled_peer_is_an_error_over_nccl(gpu, tmp_path):
    assert exit_codes(lose_a_peer, 2, tmp_path, gpu, "stalled", 4, "nccl", limit_s=70) == [0, 0]


def replay_alone(rank, device, folder):
    layer, limit_s, graph = Layer(device), 5, torch.cuda.CUDAGraph()
    inputs, buffer = layer.inputs(4), layer.buffer(8, dist.new_group(backend="nccl"), timeout_s=limit_s, **SMALL)
    expected = layer.expected(inputs)
    with torch.cuda.graph(graph):
        y = layer.call(inputs, buffer)
    dist.barrier()
    graph.replay()
    assert_same_bits(y, expected)
    if rank == 0:
        graph.replay()
        with pytest.raises(megamoe.CallFailedError, match="ran out of time waiting for a peer"):
            buffer.check()
        assert y.isnan().all()
        buffer.destroy()
        (folder / "gave-up").touch()
    deadline = time.monotonic() + 4 * limit_s
    while not (folder / "gave-up").exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    os._exit(0)


@pytest.mark.gpu
def test_a_stalled_peer_is_an_error_in_a_graph(gpu, tmp_path):
    assert exit_codes(replay_alone, 2, tmp_path, gpu, tmp_path, limit_s=90) == [0, 0]


def graphs_over_nccl(rank, device, num_ranks):
    layer, group = Layer(device, storage=V4), dist.new_group(backend="nccl")
    with layer.buffer(70, group, timeout_s=30, **SMALL) as buffer:
        inputs, graph = layer.inputs(7 - rank), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer.call(inputs, buffer)
            with pytest.raises(ValueError, match="only calls up to decode_tokens=8 have fixed shapes"):
                layer.call([part[:1].expand(9, -1) for part in inputs], buffer)
        for _ in range(3):
            for part, fresh in zip(inputs, layer.inputs(len(y), masked_ratio=0.2), strict=True):
                part.copy_(fresh)
            graph.replay()
            assert_same_bits(y, layer.expected(inputs))
        layer.generator.manual_seed(1)
        check_batches(layer, buffer, awkward_inputs(layer, 140), [(70, 3)[:num_ranks], (2, 8)[:num_ranks]])
        del graph

    with layer.buffer(8, group, timeout_s=30, **SMALL) as buffer:
        torch.cuda.set_sync_debug_mode("error")
        y = layer.call(inputs, buffer)
        torch.cuda.set_sync_debug_mode("default")
        assert_same_bits(y, layer.expected(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_nccl_in_a_cuda_graph(gpu, tmp_path, num_ranks):
    assert exit_codes(graphs_over_nccl, num_ranks, tmp_path, gpu, num_ranks, limit_s=70) == [0] * num_ranks
