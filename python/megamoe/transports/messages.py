"""Writes and reads the collective transport's messages. csrc/collective/messages.h defines them."""

from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import backend_for
from megamoe._runtime.operands import Operands, optional_address
from megamoe.transports.protocol import SharedRows
from megamoe.transports.workspace import InputViews, Workspace

_WORD = torch.int32


class ChunkCounts(NamedTuple):
    """Of one chunk, a count for each rank."""

    lines: list[int]
    results: list[int]


class Headers(NamedTuple):
    """Of the fixed messages to or from all ranks."""

    words: list[tuple[int, ...]]  # [word][rank]

    @property
    def num_tokens(self) -> tuple[int, ...]:
        return self.words[0]

    @property
    def in_graph(self) -> tuple[int, ...]:
        return self.words[1]

    def chunk_counts(self, chunk: int) -> ChunkCounts:
        return ChunkCounts(list(self.words[6 + 2 * chunk]), list(self.words[7 + 2 * chunk]))

    def agree(self) -> bool:
        identities = [_native.Identity(words) for words in zip(*self.words[2:6], strict=True)]
        return all(identity.agrees_with(identities[0]) for identity in identities)


class Messages:
    """Those of one call. Lines are int32 [lines, words], and results BF16 [rows, H]."""

    def __init__(
        self,
        form: _native.MessageFormat,
        num_ranks: int,
        rank: int,
        local: Workspace,
        received: InputViews,
        inputs: Inputs,
        identity: _native.IdentitySource,
    ) -> None:
        """`received` are the input views of `local`, of the token type that the lines are to carry."""
        x, ids, weights = inputs
        self._form, self._num_ranks, self._local, self._received = form, num_ranks, local, received
        self._is_quantized = received.x_sf is not None
        self._backend, self._operands = backend_for(local.device), Operands()
        self._places = torch.empty((num_ranks, len(ids), 2), dtype=_WORD, device=local.device)
        tokens, routing = self._operands.tokens(x), self._operands.routing(ids, weights, len(ids))
        self.batch = _native.Batch(form, rank, self._is_quantized, tokens, routing, self._places.data_ptr(), identity)

    def write_fixed(self, in_graph: bool) -> torch.Tensor:
        lines = self.write(self.batch.fixed(), self._num_ranks * self._form.fixed_lines, in_graph)
        if self._form.has_chunks and not in_graph:
            self._backend.plan(self.batch, lines.data_ptr())
        return lines

    def write(self, payload: _native.Payload, num_lines: int, in_graph: bool = False) -> torch.Tensor:
        shape = num_lines, self._form.line_bytes // _WORD.itemsize
        lines = torch.empty(shape, dtype=_WORD, device=self._local.device)
        self._backend.write_lines(payload, lines.data_ptr(), in_graph)
        return lines

    def headers(self, *fixed: torch.Tensor) -> list[Headers]:
        """Waits for the device."""
        num_words = self._form.header_bytes // _WORD.itemsize
        words = torch.stack([lines.view(self._num_ranks, -1)[:, :num_words] for lines in fixed]).tolist()
        return [Headers(list(zip(*by_rank, strict=True))) for by_rank in words]

    def read(self, lines: torch.Tensor, num_tokens: int, is_fixed: bool) -> Inputs:
        """Into the workspace's own inputs."""
        self._backend.read_lines(
            self._local.native(), self._form, lines.data_ptr(), num_tokens, is_fixed, self._is_quantized
        )
        return self._received.first(num_tokens)

    def reply(self, lines: torch.Tensor, counts: list[int]) -> torch.Tensor:
        """The results that the workspace holds for a chunk's lines, `counts` of them for each rank."""
        local = self._local
        results = torch.empty((sum(counts), local.config.hidden), dtype=torch.bfloat16, device=local.device)
        self._backend.reply(local.native(), self._form, lines.data_ptr(), len(lines), counts, results.data_ptr())
        return results

    def add_up(
        self,
        payload: _native.Payload,
        results: torch.Tensor,
        shared: SharedRows,
        y: torch.Tensor,
        fixed: torch.Tensor | None = None,
    ) -> None:
        """Fails the call if the `fixed` messages that were received are for different layers."""
        addresses = results.data_ptr(), *shared.addresses(self._operands), y.data_ptr(), optional_address(fixed)
        self._backend.sum_replies(self._local.native(), payload, *addresses)
