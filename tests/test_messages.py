"""The collective transport's kernels at sizes that processes would be too slow for: ranks are threads here."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace
from unittest import mock

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits, slice_inputs
from megamoe import testing, unfused
from megamoe._call.identity import Identity
from megamoe._runtime.devices import backend_for, resolve_num_sms
from megamoe.transports.collective import CollectiveTransport
from megamoe.transports.config import BufferConfig
from megamoe.transports.link import Link
from megamoe.transports.protocol import RankSetup


class ThreadLink(Link):
    def __init__(self, group, device, timeout_s):
        super().__init__(group, device, timeout_s)
        self.turns = count()

    def start(self, sent, sends=(), receives=()):
        turn, peers = next(self.turns), range(self.group.size())

        def posted(peer):
            return self.group.posts.setdefault((turn, peer), Future())

        posted(self.rank).set_result(sent.clone().split(list(sends) or len(sent) // len(peers)))

        def arrival():
            parts = [posted(peer).result(self.timeout_s)[self.rank] for peer in peers]
            assert not receives or list(map(len, parts)) == receives
            return torch.cat(parts)

        return arrival


def thread_ranks(layer, num_ranks, capacity, decode_tokens, chunk_tokens):
    sizes = num_ranks, layer.experts, capacity, layer.topk, layer.hidden, layer.intermediate
    config, posts = BufferConfig(*sizes, "ue8m0", None, 1, "collective", decode_tokens, chunk_tokens), {}
    groups = [SimpleNamespace(rank=lambda r=r: r, size=lambda: num_ranks, posts=posts) for r in range(num_ranks)]
    limits = 60, resolve_num_sms(None, layer.device)
    with mock.patch("megamoe.transports.collective.make_link", ThreadLink):
        transports = [CollectiveTransport(RankSetup(config, group, layer.device, *limits)) for group in groups]
    return [megamoe.SymmBuffer(config, rank, each, *limits) for rank, each in enumerate(transports)]


@pytest.mark.parametrize(
    ("sizes", "topk", "hidden", "decode_tokens", "chunk_tokens"),
    [
        pytest.param([rank % 3 for rank in range(64)], 6, 192, 2, 2, id="64 ranks, fixed"),
        pytest.param([rank % 6 for rank in range(64)], 6, 64, 2, 3, id="64 ranks, chunks"),
        pytest.param([9, 0, 4, 7], 32, 128, 3, 5, id="the most choices"),
        pytest.param([2500, 1100], 2, 64, 4, 2300, id="more tokens than a plan has threads"),
        pytest.param([50, 31], 1, 64, 1, 1, id="a header of several lines"),
        pytest.param([5, 3], 3, 7232, 4, 4, id="long lines"),
    ],
)
def test_same_bits_as_one_rank(device, sizes, topk, hidden, decode_tokens, chunk_tokens):
    layer = Layer(device, 64 if topk > 3 else 4, topk, hidden, 64)
    inputs = layer.inputs(sum(sizes), masked_ratio=0.2)
    buffers = thread_ranks(layer, len(sizes), max(sizes), decode_tokens, chunk_tokens)

    def run(rank):
        testing.dirty_buffer(buffers[rank])
        return layer.call(slice_inputs(inputs, slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))), buffers[rank])

    with ThreadPoolExecutor(len(sizes)) as pool:
        assert_same_bits(torch.cat(list(pool.map(run, range(len(sizes))))), layer.expected(inputs))


@pytest.mark.parametrize("tokens", [4, 9], ids=["fixed", "chunks"])
def test_a_rank_whose_kernel_failed_replies_with_nan(device, tokens):
    layer = Layer(device)
    inputs, buffers = layer.inputs(tokens), thread_ranks(layer, 2, tokens, 4, 5)
    inputs.topk_idx[:] = torch.tensor([0, 3])
    inputs.topk_idx[::2, 1] = 4  # on the second rank
    buffers[1].scratch[buffers[1].workspace.config.layout().failed] = 1
    with ThreadPoolExecutor(2) as pool:
        healthy, failed = pool.map(lambda buffer: layer.call(inputs, buffer), buffers)
    assert failed.isnan().all() and healthy[::2].isnan().all()
    assert_same_bits(healthy[1::2], layer.expected(inputs)[1::2])


def messages_of(layer, inputs):
    [buffer] = thread_ranks(layer, 1, len(inputs[1]), None, None)
    return buffer._transport.messages(inputs, Identity().source(buffer, buffer.token_type), buffer.token_type)


def test_a_token_is_staged_as_its_sender_staged_it(device):
    layer = Layer(device, hidden=192)
    x, ids, weights = layer.inputs(100)
    x[0, 5] = torch.nan
    tokens = megamoe.quantize_fp8(x, "fp32")
    tokens[1].mul_(torch.linspace(1, 2, 100, device=device)[:, None])
    staged = unfused.stage_tokens(tokens).to_rows()
    assert (staged[0].float().abs().amax(1) == 224).any()  # Under their own scale, such rows would be doubled.

    messages = messages_of(layer, (tokens, ids, weights))
    again = unfused.stage_tokens(messages.read(messages.write_fixed(False), 100, is_fixed=True)[0]).to_rows()
    assert torch.equal(again[0].view(torch.uint8), staged[0].view(torch.uint8)) and torch.equal(again[1], staged[1])


def test_garbage_lines_stay_within_the_reply(device):
    """An aborted exchange brings them."""
    layer = Layer(device)
    messages = messages_of(layer, layer.inputs(100))
    lines = messages.write_fixed(False).random_(-3, 40, generator=layer.generator)
    lines[::2].random_(generator=layer.generator)
    messages.read(lines, 100, is_fixed=False)
    guarded = torch.ones(60, layer.hidden, dtype=torch.bfloat16, device=device)
    with mock.patch("torch.empty", lambda *_, **__: guarded[:10]):
        messages.reply(lines, [10])
    assert (guarded[:10] == 0).any() and (guarded[10:] == 1).all()


def test_what_the_watchdog_shares_with_the_stream(device):
    words = torch.zeros(2, dtype=torch.int32, pin_memory=device.type == "cuda")
    backend, y = backend_for(device), torch.ones(3000, dtype=torch.bfloat16, device=device)
    for aborted in (0, 1):
        words[1] = aborted
        backend.count(words[0].data_ptr())
        backend.fill_nan_if(words[1].data_ptr(), y.data_ptr(), len(y) - 1)
        assert y.isnan().sum().item() == aborted * (len(y) - 1) and words[0] == aborted + 1
