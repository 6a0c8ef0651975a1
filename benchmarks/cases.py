"""What a benchmark runs: one rank's share of a model, and a batch routed over it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import megamoe
import torch
from megamoe import testing
from megamoe._runtime.checks import Tokens, parts_of
from megamoe.bench.models import MODELS, Model
from megamoe.formats.table import DEFAULT_ENCODING, widest_tokens

Call = Callable[[], torch.Tensor]

CLAMP = 10.0
ROUTINGS = ("uniform", "zipf", "hot")
_CHECKED_TOKENS = 4


class Experts:
    """One rank's share of a model's experts: an eighth, unless `count` is given."""

    def __init__(
        self,
        model: str,
        device: torch.device,
        shape: Model | None = None,
        count: int | None = None,
        encoding: str = DEFAULT_ENCODING,
    ) -> None:
        self.model, self.device, self.encoding, self.token_type = model, device, encoding, widest_tokens(encoding)
        self.clamp = CLAMP if encoding == DEFAULT_ENCODING else None  # The others' peers have none.
        self.hidden, self.intermediate, all_experts, self.topk = shape or MODELS[model]
        # The smallest models get more, so that a token still has a choice.
        self.count = count or max(all_experts // 8, 2 * self.topk)
        generator = torch.Generator(device).manual_seed(0)
        self.w1, self.w2 = testing.random_experts(self.count, self.hidden, self.intermediate, generator, encoding)
        self.l1, self.l2 = megamoe.transform_weights_for_mega_moe(self.w1, self.w2, encoding=encoding)

    def buffer(
        self, capacity: int, group: torch.distributed.ProcessGroup | None = None, **options: Any
    ) -> megamoe.SymmBuffer:
        sizes = (self.count, capacity, self.topk, self.hidden, self.intermediate)
        return megamoe.get_symm_buffer_for_mega_moe(
            group, *sizes, self.device, timeout_s=30, token_dtype=self.token_type.dtype, **options
        )

    def batch(self, tokens: int, routing: str = "uniform") -> "Batch":
        generator = torch.Generator(self.device).manual_seed(tokens)
        x, topk_idx, topk_weights = testing.random_inputs(tokens, self.hidden, self.count, self.topk, generator)
        if routing != "uniform":
            popularity = torch.ones(self.count, device=self.device)
            if routing == "zipf":
                popularity /= torch.randperm(self.count, device=self.device, generator=generator) + 1
            else:
                popularity[self.count // 2] = 1e12
            topk_idx = torch.multinomial(popularity.expand(tokens, -1), self.topk, generator=generator)
        return Batch(self, x, topk_idx, topk_weights)


@dataclass
class Batch:
    experts: Experts
    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    @property
    def tokens(self) -> Tokens:
        """As the buffer holds them."""
        return self.experts.token_type.quantize(self.x, "ue8m0")

    @property
    def flops(self) -> int:
        return 6 * self.topk_idx.numel() * self.experts.hidden * self.experts.intermediate

    @property
    def weight_bytes(self) -> int:
        """Of the experts that the batch touches, packed."""
        return len(self.topk_idx.unique()) * sum(
            part[0].nbytes for part in (*parts_of(self.experts.l1), *parts_of(self.experts.l2))
        )

    def rest(self) -> None:
        """Long runs reach the power limit, and what is timed next would start from it."""
        if self.flops > 2e11 and self.experts.device.type == "cuda":
            time.sleep(0.5 if self.flops > 2e12 else 0.1)

    def sample_reference(self) -> tuple[slice, torch.Tensor]:
        rows = slice(None, None, max(1, len(self.x) // _CHECKED_TOKENS))
        inputs = (self.x[rows], self.topk_idx[rows], self.topk_weights[rows])
        return rows, megamoe.reference.moe(
            *inputs,
            self.experts.w1,
            self.experts.w2,
            activation_clamp=self.experts.clamp,
            encoding=self.experts.encoding,
        )


MakeCall = Callable[[Batch], Call]
