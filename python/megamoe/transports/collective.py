"""The layer for ranks that cannot map each other's memory. docs/scaling.md describes the messages.

Each rank runs the tokens that it receives as a layer of its own experts alone, which leaves a result in each slot.
Those go home unsummed, and are added there in slot order, so the bits are those of the symmetric path.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist

from megamoe import _native, symmetric
from megamoe._checks import Inputs
from megamoe._config import BufferConfig
from megamoe._devices import backend_for
from megamoe._waiting import release_collected
from megamoe.buffer import SymmBuffer
from megamoe.transports.link import Arrival, make_link
from megamoe.transports.messages import Headers, Messages

# Runs inputs on a buffer of one rank, which keeps each slot's result until its next call.
RunExperts = Callable[[Inputs, SymmBuffer], object]
RunShared = Callable[[], torch.Tensor | None]


class CollectiveBuffer(SymmBuffer):
    """It maps no peer's memory. The tokens that it receives run on `local`, a buffer of one rank."""

    def __init__(
        self,
        config: BufferConfig,
        group: dist.ProcessGroup | None,
        device: torch.device,
        timeout_s: float,
        num_sms: int,
    ) -> None:
        self._describe(config, group.rank() if group else 0, device, timeout_s, num_sms)
        self.decode_tokens, self.chunk_tokens = config.collective_tokens()
        self._format = _native.MessageFormat(config.shape(), self.decode_tokens, self.chunk_tokens)
        own = replace(
            config,
            num_ranks=1,
            num_experts=self.num_local_experts,
            num_max_tokens_per_rank=self.num_ranks * max(self.decode_tokens, self.chunk_tokens),
            num_shared_experts=1,
            x_sf_format="fp32",
        )
        layout = own.layout()
        self.local = SymmBuffer(own, 0, symmetric.allocate(None, layout.symmetric_bytes, device), timeout_s, num_sms)
        fixed_bytes = self.num_ranks * self.decode_tokens * self.num_topk * self.hidden * torch.bfloat16.itemsize
        self._fixed_results = slice(layout.results, layout.results + fixed_bytes)
        self._rank, self.scratch = self.local.native(), self.local.scratch
        self._failed_flag = self.scratch.data_ptr() + layout.failed

        inputs = config.layout()
        self._view_inputs(torch.zeros(inputs.symmetric_bytes - inputs.x, dtype=torch.uint8, device=device), inputs.x)
        self.num_bytes = self.local.num_bytes + len(self.buffer)
        self._link = make_link(group, device, timeout_s)
        self._finalizer = weakref.finalize(self, self._link.close)

    def connect(self) -> None:
        self._link.connect()

    def native(self) -> _native.Rank:
        rank = super().native()
        self._link.check()
        return rank

    def run(self, call: object) -> NoReturn:
        raise ValueError(
            "buffer has transport='collective', whose rows are not in memory that peers can address; "
            "call megamoe.moe or megamoe.unfused.moe, and not their steps"
        )

    def destroy(self) -> None:
        with self._calling:
            super().destroy()
            self.local.destroy()
            self._link.close()
            release_collected(self.device)

    def exchange(
        self, y: torch.Tensor, inputs: Inputs, identity_source: _native.IdentitySource, run_experts: RunExperts, run_shared: RunShared
    ) -> None:
        """One call. `run_shared` is called while the tokens are on their way."""
        is_captured = self._is_captured(len(y))
        with self._calling, self._link.call(y), torch.no_grad():
            self.local.timeline = self.timeline
            messages = Messages(self._format, self, self.local, inputs, identity_source)
            sent = messages.write_fixed(is_captured)
            arrival = self._link.start(sent)
            shared = run_shared()
            received = arrival()
            if is_captured or self.num_max_tokens_per_rank <= self.decode_tokens:
                return self._run_fixed(y, messages, received, run_experts, shared)

            own, theirs = messages.headers(sent, received)
            self._link.check()  # An exchange that was aborted brings garbage.
            if max(theirs.num_tokens) > self.decode_tokens and not any(theirs.in_graph) and theirs.agree():
                del sent, received, arrival  # Their memory can serve the chunks.
                return self._run_chunks(y, messages, own, theirs, run_experts, shared)
            self._run_fixed(y, messages, received, run_experts, shared)
            if not theirs.agree():
                self.check()  # The rows past the fixed ones were never written, so this cannot wait for a later call.
            if len(y) > self.decode_tokens:
                raise self._link.fail(
                    f"has {len(y)} tokens while rank {theirs.in_graph.index(1)} replays a CUDA graph, "
                    f"which takes no more than decode_tokens={self.decode_tokens} from any rank"
                )

    def _is_captured(self, num_tokens: int) -> bool:
        """Raises if it is, but cannot be."""
        if self.device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
            return False
        if not self._link.is_on_stream and self.num_ranks > 1:
            raise ValueError("the buffer's group moves data through the host, so no call can be captured; use NCCL")
        if num_tokens > self.decode_tokens:
            raise ValueError(
                f"a call of {num_tokens} tokens is being captured, but only calls up to decode_tokens="
                f"{self.decode_tokens} have fixed shapes; create the buffer with a larger one on every rank"
            )
        return True

    def _send_back(self, results: torch.Tensor, sends: Sequence[int] = (), receives: Sequence[int] = ()) -> Arrival:
        """Peers do not see the local buffer's failures, so a call that failed there must send them NaN."""
        backend_for(self.device).fill_nan_if(self._failed_flag, results.data_ptr(), results.numel())
        return self._link.start(results, sends, receives)

    def _run_fixed(
        self,
        y: torch.Tensor,
        messages: Messages,
        lines: torch.Tensor,
        run_experts: RunExperts,
        shared: torch.Tensor | None,
    ) -> None:
        """Every rank has sent a line for every token, and gets a row for every slot."""
        run_experts(messages.read(lines, self.num_ranks * self.decode_tokens, is_fixed=True), self.local)
        results = self.local.buffer[self._fixed_results].view(torch.bfloat16).view(-1, self.hidden)
        messages.add_up(messages.batch.fixed(), self._send_back(results)(), shared, y, lines)

    def _run_chunks(
        self,
        y: torch.Tensor,
        messages: Messages,
        own: Headers,
        theirs: Headers,
        run_experts: RunExperts,
        shared: torch.Tensor | None,
    ) -> None:
        """A rank gets only the lines that need it, and returns only its own slots' rows."""
        num_chunks = -(-max(theirs.num_tokens) // self.chunk_tokens)
        payloads = [messages.batch.chunk(index, *own.chunk_counts(index)) for index in range(num_chunks)]

        def send_tokens(index: int) -> Arrival:
            counts = own.chunk_counts(index).lines
            return self._link.start(messages.write(payloads[index], sum(counts)), counts, theirs.chunk_counts(index).lines)

        def send_results(index: int, lines: torch.Tensor) -> Arrival:
            run_experts(messages.read(lines, len(lines), is_fixed=False), self.local)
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


def first_tokens(inputs: Inputs, count: int) -> Inputs:
    x, ids, weights = inputs
    return x[:count] if isinstance(x, torch.Tensor) else (x[0][:count], x[1][:count]), ids[:count], weights[:count]
