"""The layer for ranks that cannot map each other's memory. docs/scaling.md describes the messages.

Each rank runs the tokens that it receives as a layer of its own experts alone, which leaves a result in each slot.
Those go home unsummed, and are added there in slot order, so the bits are those of the symmetric path.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch

from megamoe import _native
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import backend_for, synchronize
from megamoe._runtime.groups import on_every_rank
from megamoe._runtime.waiting import interruptibly, release_collected
from megamoe.formats.table import TOKEN_TYPES
from megamoe.formats.token_type import TokenType
from megamoe.transports.collective_backward import CollectiveBackward
from megamoe.transports.link import Arrival, make_link
from megamoe.transports.local import allocate_in_process
from megamoe.transports.messages import Headers, Messages
from megamoe.transports.protocol import (
    BackwardBatch,
    Experts,
    ExpertsBackward,
    RankSetup,
    SharedRows,
    TokenGradients,
    Transport,
)
from megamoe.transports.workspace import NO_IDENTITY, InputViews, Workspace


def connect(setup: RankSetup) -> Transport:
    transport = on_every_rank(setup.group, lambda: CollectiveTransport(setup), setup.device)
    transport.link.connect()
    return transport


class CollectiveTransport:
    """Its workspace is one of a single rank, on which it runs the tokens that it receives."""

    maps_peers = False

    def __init__(self, setup: RankSetup) -> None:
        config, group, device, timeout_s, num_sms = setup
        self.config, self.rank, self.device = config, setup.rank, device
        self.decode_tokens, self.chunk_tokens = config.collective_tokens()
        self._format = _native.MessageFormat(config.shape(), self.decode_tokens, self.chunk_tokens)
        own = replace(
            config,
            num_ranks=1,
            num_experts=config.num_local_experts,
            num_max_tokens_per_rank=config.num_ranks * max(self.decode_tokens, self.chunk_tokens),
            num_shared_experts=1,
            x_sf_format="fp32",
        )
        layout = own.layout()
        [memory] = allocate_in_process(1, layout.symmetric_bytes, device)
        self.workspace = Workspace(own, 0, memory, timeout_s, num_sms)
        served = (each for each in TOKEN_TYPES.values() if each.dtype.itemsize <= config.token_dtype.itemsize)
        self._received = {tokens: InputViews.of(own, memory.local, tokens) for tokens in served}
        fixed_rows = config.num_ranks * self.decode_tokens * config.num_topk
        results = memory.local[layout.results :][: fixed_rows * config.hidden * torch.bfloat16.itemsize]
        self._fixed_results = results.view(torch.bfloat16).view(fixed_rows, config.hidden)
        self._failed_flag = self.workspace.scratch.data_ptr() + layout.failed

        whole = config.layout()
        inputs = torch.zeros(whole.symmetric_bytes - whole.x, dtype=torch.uint8, device=device)
        self._inputs = InputViews.of(config, inputs, config.token_type, left_out=whole.x)
        self.num_bytes = self.workspace.num_bytes + len(inputs)
        self.link = make_link(group, device, timeout_s)
        weakref.finalize(self, self.link.close)

    def input_views(self) -> InputViews:
        return self._inputs

    def check(self) -> None:
        self.link.check()

    def close(self) -> None:
        self.workspace.close()
        del self._received, self._fixed_results, self._inputs
        self.link.close()
        release_collected(self.device)

    def messages(self, inputs: Inputs, identity: _native.IdentitySource, tokens: TokenType) -> Messages:
        return Messages(
            self._format, self.config.num_ranks, self.rank, self.workspace, self._received[tokens], inputs, identity
        )

    def run_layer(self, experts: Experts, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor) -> None:
        is_captured, inputs = self._is_captured(len(y)), _first_tokens(inputs, len(y))
        with self.link.call(y), torch.no_grad():
            messages = self.messages(inputs, identity, experts.token_type)
            sent = messages.write_fixed(is_captured)
            arrival = self.link.start(sent)
            shared = experts.run_shared(inputs[0], self.workspace.num_sms)  # while the tokens are on their way
            received = arrival()
            if is_captured or self.config.num_max_tokens_per_rank <= self.decode_tokens:
                return self._run_fixed(y, messages, received, experts, shared)

            own, theirs = messages.headers(sent, received)
            self.link.check()  # An exchange that was aborted brings garbage.
            if max(theirs.num_tokens) > self.decode_tokens and not any(theirs.in_graph) and theirs.agree():
                del sent, received, arrival  # Their memory can serve the chunks.
                return self._run_chunks(y, messages, own, theirs, experts, shared)
            self._run_fixed(y, messages, received, experts, shared)
            if not theirs.agree():  # The rows past the fixed ones were never written, so this cannot wait.
                interruptibly(lambda: synchronize(self.device))
                self.workspace.native(self.rank)
            if len(y) > self.decode_tokens:
                raise self.link.fail(
                    f"has {len(y)} tokens while rank {theirs.in_graph.index(1)} replays a CUDA graph, "
                    f"which takes no more than decode_tokens={self.decode_tokens} from any rank"
                )

    def run_backward(
        self, experts: ExpertsBackward, batch: BackwardBatch, identity: _native.IdentitySource
    ) -> TokenGradients:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError("a backward pass on the collective transport waits on the host; do not capture it")
        with self.link.call(batch.x.new_empty(0)):
            self._agree_on_backward(batch, identity)
            size = self.config.backward_tokens(self.chunk_tokens)
            gradients = CollectiveBackward(self.config, self.link, self.workspace, size).run(experts, batch)
            interruptibly(lambda: synchronize(self.device))  # The weights' gradients would not show a failure.
        self.link.check()
        self.workspace.native(self.rank)
        return gradients

    def _agree_on_backward(self, batch: BackwardBatch, identity: _native.IdentitySource) -> None:
        """By the messages that a forward call starts with, since a peer may be making one. The tag tells them apart."""
        inputs = batch.x, batch.topk_idx, batch.topk_weights
        messages = self.messages(_first_tokens(inputs, 0), identity.with_tag_inverted(), self.config.token_type)
        [theirs] = messages.headers(self.link.start(messages.write_fixed(False))())
        self.link.check()
        if not theirs.agree():
            self._send_back(self._fixed_results)()
            raise self.link.fail("is in the backward pass of a layer, and a peer is in another layer or pass")

    def _run_received(self, experts: Experts, inputs: Inputs) -> None:
        """Only the result in each slot is wanted, and not the sums."""
        sums = torch.empty(len(inputs[1]), self.config.hidden, dtype=torch.bfloat16, device=self.device)
        experts.run(self.workspace, inputs, NO_IDENTITY, sums, False)  # Identities travel in the messages.

    def _is_captured(self, num_tokens: int) -> bool:
        """Raises if it is, but cannot be."""
        if self.device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
            return False
        if not self.link.is_on_stream and self.config.num_ranks > 1:
            raise ValueError("the buffer's group moves data through the host, so no call can be captured; use NCCL")
        if num_tokens > self.decode_tokens:
            raise ValueError(
                f"a call of {num_tokens} tokens is being captured, but only calls up to decode_tokens="
                f"{self.decode_tokens} have fixed shapes; create the buffer with a larger one on every rank"
            )
        return True

    def _send_back(self, results: torch.Tensor, sends: Sequence[int] = (), receives: Sequence[int] = ()) -> Arrival:
        """Peers do not see the workspace's failures, so a call that failed there must send them NaN."""
        backend_for(self.device).fill_nan_if(self._failed_flag, results.data_ptr(), results.numel())
        return self.link.start(results, sends, receives)

    def _run_fixed(
        self,
        y: torch.Tensor,
        messages: Messages,
        lines: torch.Tensor,
        experts: Experts,
        shared: SharedRows,
    ) -> None:
        """Every rank has sent a line for every token, and gets a row for every slot."""
        self._run_received(experts, messages.read(lines, self.config.num_ranks * self.decode_tokens, is_fixed=True))
        messages.add_up(messages.batch.fixed(), self._send_back(self._fixed_results)(), shared, y, lines)

    def _run_chunks(
        self,
        y: torch.Tensor,
        messages: Messages,
        own: Headers,
        theirs: Headers,
        experts: Experts,
        shared: SharedRows,
    ) -> None:
        """A rank gets only the lines that need it, and returns only its own slots' rows."""
        num_chunks = -(-max(theirs.num_tokens) // self.chunk_tokens)
        payloads = [messages.batch.chunk(index, *own.chunk_counts(index)) for index in range(num_chunks)]

        def send_tokens(index: int) -> Arrival:
            counts = own.chunk_counts(index).lines
            return self.link.start(
                messages.write(payloads[index], sum(counts)), counts, theirs.chunk_counts(index).lines
            )

        def send_results(index: int, lines: torch.Tensor) -> Arrival:
            self._run_received(experts, messages.read(lines, len(lines), is_fixed=False))
            counts = theirs.chunk_counts(index).results
            return self._send_back(messages.reply(lines, counts), counts, own.chunk_counts(index).results)

        # While a chunk is multiplied, the next one's tokens and the last one's results are on their way.
        tokens, results = {0: send_tokens(0)}, {}
        for index in range(num_chunks + 1):
            if index + 1 < num_chunks:
                tokens[index + 1] = send_tokens(index + 1)
            if index < num_chunks:
                results[index] = send_results(index, tokens.pop(index)())
            if index > 0:
                messages.add_up(payloads[index - 1], results.pop(index - 1)(), shared, y)


def _first_tokens(inputs: Inputs, count: int) -> Inputs:
    x, ids, weights = inputs
    return x[:count] if isinstance(x, torch.Tensor) else (x[0][:count], x[1][:count]), ids[:count], weights[:count]
