"""The backward pass for ranks that cannot map each other's memory.

A token and its output's gradient go once to each rank that has one of its experts, which runs them as a layer of its
own experts alone. The token's rank adds up the replies in the order of the ranks.
"""

from typing import NamedTuple

import torch

from megamoe.transports.config import BufferConfig
from megamoe.transports.link import Link
from megamoe.transports.protocol import BackwardBatch, ExpertsBackward, TokenGradients
from megamoe.transports.workspace import NO_IDENTITY, Workspace

_WORD = torch.int32


class CollectiveBackward(NamedTuple):
    config: BufferConfig
    link: Link
    local: Workspace
    chunk_tokens: int

    def run(self, experts: ExpertsBackward, batch: BackwardBatch) -> TokenGradients:
        config, size = self.config, self.chunk_tokens
        is_used = (batch.topk_idx >= 0) & (batch.topk_idx < config.num_experts)
        ids = torch.where(is_used, batch.topk_idx, -1)
        batch = batch._replace(topk_idx=ids.to(_WORD), topk_weights=batch.topk_weights.float())
        sizes = self._tell([len(ids)] * config.num_ranks)
        chunks = [batch.rows(first, size) for first in range(0, max(*sizes, 1), size)]
        return TokenGradients.join([self._run_chunk(experts, chunk, len(chunks) == 1) for chunk in chunks])

    def _tell(self, numbers: list[int]) -> list[int]:
        """Gives each rank its number, and returns theirs for this one."""
        theirs: list[int] = self.link.start(torch.tensor(numbers, device=self.local.device))().tolist()
        self.link.check()  # An exchange that was aborted brings garbage.
        return theirs

    def _run_chunk(self, experts: ExpertsBackward, chunk: BackwardBatch, is_whole: bool) -> TokenGradients:
        num_local = self.config.num_local_experts
        ranks = torch.arange(self.config.num_ranks, device=self.local.device)
        is_needed = (chunk.topk_idx // num_local == ranks[:, None, None]).any(2)
        tokens, sends = is_needed.nonzero()[:, 1], is_needed.sum(1).tolist()
        receives = self._tell(sends)

        lines = self.link.start(_joined(chunk)[tokens], sends, receives)()
        received = BackwardBatch(*_split(lines, chunk))
        received = received._replace(topk_idx=received.topk_idx - self.link.rank * num_local)
        own = experts.run(self.local, received, NO_IDENTITY, is_whole)
        replies = self.link.start(_joined(own), receives, sends)()

        sums = [part.new_zeros((len(chunk.x), part.shape[1]), dtype=torch.float32) for part in own]
        for rows, reply in zip(tokens.split(sends), replies.split(sends), strict=True):
            for total, part in zip(sums, _split(reply, own), strict=True):
                total[rows] += part
        return TokenGradients(sums[0].bfloat16(), sums[1])


def _joined(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.cat([part.clone(memory_format=torch.contiguous_format).view(_WORD) for part in parts], 1)


def _split(lines: torch.Tensor, like: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    widths = [part.shape[1] * part.itemsize // _WORD.itemsize for part in like]
    return [words.view(part.dtype) for words, part in zip(lines.split(widths, 1), like, strict=True)]
