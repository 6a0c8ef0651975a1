"""The layer for ranks that cannot map each other's memory. docs/scaling.md describes the messages.

Each rank runs the tokens that it receives as a layer of its own experts alone, which leaves a result in each slot.
Those go home unsummed, and are added there in slot order, so the bits are those of the symmetric path.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
import torch.distributed as dist

from megamoe import _native, symmetric
from megamoe._checks import Inputs, Tokens, k_blocks_in
from megamoe._config import BufferConfig
from megamoe._operands import Operands, optional_address
from megamoe.buffer import SymmBuffer
from megamoe.staged import padded, stage_tokens, word_positions
from megamoe.transports.link import Arrival, make_link

# Runs inputs on a buffer of one rank.
RunExperts = Callable[[Inputs, SymmBuffer], object]
RunShared = Callable[[], torch.Tensor | None]

_NO_HOME = -1
_HEADER_WORDS = 2  # the sender's number of tokens, and whether it is in a graph


@dataclass
class _Chunk:
    """Some of a rank's tokens, and how many tokens and results it exchanges with each rank for them."""

    rows: slice
    tokens: torch.Tensor  # within `rows`, the token of each line that is sent
    slots: torch.Tensor  # and the slot of each result that returns
    tokens_out: list[int]
    results_in: list[int]
    tokens_in: list[int]
    results_out: list[int]


class CollectiveBuffer(SymmBuffer):
    """Only `local`, this rank's own, is known to the kernels."""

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
        own = replace(
            config,
            num_ranks=1,
            num_experts=self.num_local_experts,
            num_max_tokens_per_rank=self.num_ranks * max(self.decode_tokens, self.chunk_tokens),
            num_shared_experts=1,
        )
        layout = own.layout()
        self.local = SymmBuffer(own, 0, symmetric.allocate(None, layout.symmetric_bytes, device), timeout_s, num_sms)
        self._results_at = layout.results
        self._rank, self.scratch = self.local.native(), self.local.scratch

        inputs = config.layout()
        self._view_inputs(torch.zeros(inputs.symmetric_bytes - inputs.x, dtype=torch.uint8, device=device), inputs.x)
        self.num_bytes = self.local.num_bytes + len(self.buffer)
        self._ranks = torch.arange(self.num_ranks, device=device)[:, None, None]
        word_positions(device)  # Its first use cannot be captured.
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

    def exchange(self, y: torch.Tensor, inputs: Inputs, run_experts: RunExperts, run_shared: RunShared) -> None:
        """One call. `run_shared` is called while the tokens are on their way."""
        num_tokens, is_captured = len(y), self._is_captured(len(y))
        with self._calling, self._link.call(y), torch.no_grad():
            self.local.timeline = self.timeline
            x, ids, weights = inputs
            ids = ids.clamp(-1, self.num_experts).int()
            lines = self._to_lines(x, ids, weights)
            arrival = self._send_fixed(lines, is_captured)
            shared = run_shared()
            message = arrival().view(self.num_ranks, self.decode_tokens + 1, -1)

            sizes, in_graph = [0], [int(is_captured)]
            if not is_captured and self.num_max_tokens_per_rank > self.decode_tokens:
                sizes, in_graph = self._to_host(message[:, -1, :_HEADER_WORDS].T)
            if max(sizes) > self.decode_tokens and not any(in_graph):
                return self._run_chunks(y, lines, ids, max(sizes), run_experts, shared)
            self._run_fixed(y[: self.decode_tokens], message[:, :-1], ids[: self.decode_tokens], run_experts, shared)
            if num_tokens > self.decode_tokens:
                raise self._link.fail(
                    f"has {num_tokens} tokens while rank {in_graph.index(1)} replays a CUDA graph, "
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

    def _to_host(self, tensor: torch.Tensor) -> list[list[int]]:
        values: list[list[int]] = tensor.tolist()
        self._link.check()  # An exchange that was aborted brings garbage.
        return values

    # A token travels as a line of 32-bit words: its E4M3 codes, its scale, its routing weights and its ids.

    def _to_lines(self, x: Tokens, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        codes, scale = stage_tokens(x).to_rows()
        return torch.cat([*(part.view(torch.int32) for part in (codes, scale, weights.float().contiguous())), ids], 1)

    def _from_lines(self, lines: torch.Tensor) -> Inputs:
        codes, scale, weights, ids = lines.split([self.hidden // 4, 1, self.num_topk, self.num_topk], -1)
        scales = scale.view(torch.float32).expand(*scale.shape[:-1], k_blocks_in(self.hidden))
        own_ids = ids - self.rank * self.num_local_experts  # Those of other ranks' experts become unused.
        x = codes.view(torch.float8_e4m3fn).flatten(0, -2), scales.flatten(0, -2)
        return x, own_ids.flatten(0, -2), weights.view(torch.float32).flatten(0, -2)

    def _run_received(self, lines: torch.Tensor, run_experts: RunExperts) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the local id and the result of each slot. The local buffer's next call overwrites the results."""
        inputs = self._from_lines(lines)
        run_experts(inputs, self.local)
        ids = inputs[1].flatten()
        results = self.local.buffer[self._results_at :][: len(ids) * self.hidden * 2]
        return ids, results.view(torch.bfloat16).view(-1, self.hidden)

    def _owners(self, ids: torch.Tensor) -> torch.Tensor:
        """[..., rank, token, choice]: whether that rank has the slot's expert."""
        return ids.unsqueeze(-3) // self.num_local_experts == self._ranks

    def _used(self, ids: torch.Tensor) -> torch.Tensor:
        """The ids as the local buffer's sum takes them. To it, any of its own experts will do."""
        return torch.where(ids < self.num_experts, ids.clamp(max=0), -1)

    def _sum(
        self, y: torch.Tensor, used: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, shared: torch.Tensor | None
    ) -> None:
        operands, count = Operands(), torch.full((1,), len(rows), dtype=torch.int32, device=self.device)
        grouping = operands.grouping(count, padded(len(rows)))
        self.local.run(
            lambda backend, rank: backend.combine(
                rank=rank,
                rows=rows.data_ptr(),
                homes=operands.words(slots, torch.int32),
                grouping=grouping,
                routing=operands.routing(used, None, len(y)),
                y=y.data_ptr(),
                shared_rows=optional_address(shared),
            )
        )

    # Up to decode_tokens: every rank gets every line, and returns a row for every slot.

    def _send_fixed(self, lines: torch.Tensor, is_captured: bool) -> Arrival:
        message = lines.new_zeros((self.decode_tokens + 1, lines.shape[1]))
        message[:, -self.num_topk :] = -1
        message[: min(len(lines), self.decode_tokens)] = lines[: self.decode_tokens]
        for word, value in enumerate((len(lines), is_captured)):
            message[-1, word].fill_(value)
        return self._link.start(message.repeat(self.num_ranks, 1))

    def _run_fixed(
        self,
        y: torch.Tensor,
        lines: torch.Tensor,
        ids: torch.Tensor,
        run_experts: RunExperts,
        shared: torch.Tensor | None,
    ) -> None:
        arrival = self._link.start(self._run_received(lines, run_experts)[1])
        homes = torch.full((self.num_ranks, self.decode_tokens * self.num_topk), _NO_HOME, device=self.device)
        slots = torch.arange(ids.numel(), device=self.device)
        homes[:, : len(slots)] = torch.where(self._owners(ids).flatten(1), slots, _NO_HOME)
        self._sum(y, self._used(ids), arrival(), homes.flatten(), shared)

    # Beyond it: a rank gets only the lines that need it, and returns only its own slots' rows.

    def _plan(self, ids: torch.Tensor, most_tokens: int) -> Iterator[_Chunk]:
        """For all chunks at once, because the host's time for each launch is what a small chunk costs."""
        size, num_ranks = self.chunk_tokens, self.num_ranks
        num_chunks = -(-most_tokens // size)
        whole_chunks = torch.nn.functional.pad(ids, (0, 0, 0, num_chunks * size - len(ids)), value=-1)
        owners = self._owners(whole_chunks.view(num_chunks, size, -1))
        masks = owners.any(3), owners.flatten(2)  # [chunk, rank, token] and [chunk, rank, slot]
        own = torch.stack([mask.sum(2).T for mask in masks], 1)
        on_device = torch.cat([own, self._link.start(own)()], 1)  # [rank, kind of count, chunk]
        counts = [
            [chunk[first : first + num_ranks] for first in range(0, len(chunk), num_ranks)]
            for chunk in self._to_host(on_device.permute(2, 1, 0).flatten(1))
        ]

        def by_chunk(kind: int) -> list[torch.Tensor]:
            totals = [sum(chunk[kind]) for chunk in counts]
            return list(_where_true(masks[kind].flatten(0, 1), sum(totals)).int().split_with_sizes(totals))

        for index, (tokens, slots) in enumerate(zip(by_chunk(0), by_chunk(1), strict=True)):
            yield _Chunk(slice(index * size, (index + 1) * size), tokens, slots, *counts[index])

    def _run_chunks(
        self,
        y: torch.Tensor,
        lines: torch.Tensor,
        ids: torch.Tensor,
        most_tokens: int,
        run_experts: RunExperts,
        shared: torch.Tensor | None,
    ) -> None:
        def send_tokens(chunk: _Chunk) -> Arrival:
            return self._link.start(lines[chunk.rows].index_select(0, chunk.tokens), chunk.tokens_out, chunk.tokens_in)

        def send_results(chunk: _Chunk, tokens: Arrival) -> Arrival:
            own_ids, results = self._run_received(tokens(), run_experts)
            slots = _where_true((own_ids >= 0) & (own_ids < self.num_local_experts), sum(chunk.results_out))
            return self._link.start(results.index_select(0, slots), chunk.results_out, chunk.results_in)

        def add_up(chunk: _Chunk, results: Arrival) -> None:
            rows = chunk.rows
            self._sum(y[rows], used[rows], results(), chunk.slots, None if shared is None else shared[rows])

        # While a chunk is multiplied, the next one's tokens and the last one's results are on their way.
        chunks, used = list(self._plan(ids, most_tokens)), self._used(ids)
        tokens, results = {0: send_tokens(chunks[0])}, {}
        for index in range(len(chunks) + 1):
            if index + 1 < len(chunks):
                tokens[index + 1] = send_tokens(chunks[index + 1])
            if index < len(chunks):
                results[index] = send_results(chunks[index], tokens.pop(index))
            if index > 0:
                add_up(chunks[index - 1], results.pop(index - 1))


def _where_true(mask: torch.Tensor, count: int) -> torch.Tensor:
    """The last index of each of `count` true values, in order, without waiting for the device."""
    return torch.nonzero_static(mask, size=count, fill_value=0)[:, -1]


def first_tokens(inputs: Inputs, count: int) -> Inputs:
    x, ids, weights = inputs
    return x[:count] if isinstance(x, torch.Tensor) else (x[0][:count], x[1][:count]), ids[:count], weights[:count]
