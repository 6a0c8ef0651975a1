"""What a benchmark runs: one rank's share of a model, and a batch routed over it."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import megamoe
import torch
import torch.distributed as dist
from megamoe import testing
from megamoe._runtime import groups
from megamoe._runtime.checks import Tokens, parts_of
from megamoe.bench.models import MODELS, Model
from megamoe.formats.table import DEFAULT_ENCODING, widest_tokens

Call = Callable[[], torch.Tensor]

CLAMP = 10.0
# FP8 tokens and activations cost about 4.6e-2, and a sample is a few tokens.
ERROR_LIMIT = 6e-2
ROUTINGS = ("uniform", "zipf", "hot")
_CHECKED_TOKENS = 4


class Experts:
    """One rank's share of a model's experts. With no `group`, it has all that tokens choose: an eighth, or `count`."""

    def __init__(
        self,
        model: str,
        device: torch.device,
        shape: Model | None = None,
        count: int | None = None,
        encoding: str = DEFAULT_ENCODING,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.model, self.device, self.encoding, self.token_type = model, device, encoding, widest_tokens(encoding)
        self.clamp = CLAMP if encoding == DEFAULT_ENCODING else None  # The others' peers have none.
        self.hidden, self.intermediate, all_experts, self.topk = shape or MODELS[model]
        self.group = group
        self.rank, num_ranks = (group.rank(), group.size()) if group else (0, 1)
        # The smallest models get more, so that a token still has a choice.
        self.count = count or (all_experts // num_ranks if group else max(all_experts // 8, 2 * self.topk))
        self.total = self.count * num_ranks
        generator = torch.Generator(device).manual_seed(self.rank)
        self.w1, self.w2 = testing.random_experts(self.count, self.hidden, self.intermediate, generator, encoding)
        self.l1, self.l2 = megamoe.transform_weights_for_mega_moe(self.w1, self.w2, encoding=encoding)

    @functools.cached_property
    def device_group(self) -> dist.ProcessGroup:
        """The same ranks, for a peer that wants NCCL."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1)
        on_gpu = self.device.type == "cuda"
        group: dist.ProcessGroup = dist.new_group(backend="nccl", device_id=self.device) if on_gpu else dist.new_group()
        return group

    def buffer(self, capacity: int, group: dist.ProcessGroup | None = None, **options: Any) -> megamoe.SymmBuffer:
        sizes = (self.total, capacity, self.topk, self.hidden, self.intermediate)
        return megamoe.get_symm_buffer_for_mega_moe(
            group or self.group, *sizes, self.device, timeout_s=30, token_dtype=self.token_type.dtype, **options
        )

    def batch(self, tokens: int, routing: str = "uniform") -> "Batch":
        """Each rank has its own tokens, and the same experts are popular on all."""
        generator = torch.Generator(self.device).manual_seed(tokens + (self.rank << 24))
        x, topk_idx, topk_weights = testing.random_inputs(tokens, self.hidden, self.total, self.topk, generator)
        if routing != "uniform":
            popularity = torch.ones(self.total, device=self.device)
            if routing == "zipf":
                common = torch.Generator(self.device).manual_seed(tokens) if self.group else generator
                popularity /= torch.randperm(self.total, device=self.device, generator=common) + 1
            else:
                popularity[self.total // 2] = 1e12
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
        """Every rank must call. Each works out what its own experts add to every rank's sample."""
        experts, rows = self.experts, slice(None, None, max(1, len(self.x) // _CHECKED_TOKENS))
        samples = groups.gather(
            experts.group, [each[rows].cpu() for each in (self.x, self.topk_idx, self.topk_weights)]
        )
        x, topk_idx, topk_weights = (torch.cat(parts).to(experts.device) for parts in zip(*samples, strict=True))
        options: dict[str, Any] = {"encoding": experts.encoding, "first_expert": experts.rank * experts.count}
        y = megamoe.reference.moe(
            x, topk_idx, topk_weights, experts.w1, experts.w2, activation_clamp=experts.clamp, **options
        ).cpu()
        if experts.group:
            dist.all_reduce(y, group=experts.group)
        return rows, y.chunk(len(samples))[experts.rank].to(experts.device)


MakeCall = Callable[[Batch], Call]
