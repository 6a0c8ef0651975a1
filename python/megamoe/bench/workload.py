"""One rank's random tokens and experts, and the calls on them."""

import random
from typing import Any

import torch

import megamoe
from megamoe import testing
from megamoe.bench.options import Options


class Workload:
    def __init__(self, options: Options, buffer: megamoe.SymmBuffer, round_index: int) -> None:
        self.options, self.buffer = options, buffer
        chance = random.Random(f"{options.seed} {round_index} {buffer.rank}")
        generator = torch.Generator(buffer.device).manual_seed(chance.getrandbits(32))
        capacity = options.num_max_tokens_per_rank
        self.num_tokens = options.num_tokens or capacity - chance.randint(
            0, min(options.num_max_removed_tokens, capacity)
        )
        self.inputs = testing.random_inputs(
            self.num_tokens, options.hidden, options.num_experts, options.num_topk, generator, options.masked_ratio
        )
        sizes = buffer.num_local_experts, options.hidden, options.intermediate_hidden
        gated = options.variant.is_gated
        self.w1, self.w2 = testing.random_experts(*sizes, generator, options.weights, gated)
        self.l1, self.l2 = megamoe.transform_weights_for_mega_moe(
            self.w1, self.w2, encoding=options.weights, gated=gated
        )
        self.variant = options.variant.keywords(*sizes, generator)
        self.stored_shared, self.shared = options.storage.shared_keywords(*sizes[1:], generator, gated)
        self.tokens = buffer.token_type.quantize(self.inputs.x, buffer.x_sf_format)
        self.y = torch.full_like(self.inputs.x, torch.nan)
        testing.fill_buffer(buffer, self.tokens, self.inputs.topk_idx, self.inputs.topk_weights)

    def fused(self, statistics: torch.Tensor | None = None) -> torch.Tensor:
        megamoe.fp8_fp4_mega_moe(self.y, self.l1, self.l2, self.buffer, **self._keywords(statistics))
        return self.y

    def fused_from_bf16(self, statistics: torch.Tensor | None = None) -> torch.Tensor:
        return megamoe.moe(*self.inputs, self.l1, self.l2, self.buffer, **self._keywords(statistics))

    def unfused(self, statistics: torch.Tensor | None = None) -> torch.Tensor:
        _, topk_idx, topk_weights = self.inputs
        return megamoe.unfused.moe(
            self.tokens, topk_idx, topk_weights, self.l1, self.l2, self.buffer, **self._keywords(statistics)
        )

    def _keywords(self, statistics: torch.Tensor | None) -> dict[str, Any]:
        return {
            "cumulative_local_expert_recv_stats": statistics,
            "fast_math": self.options.fast_math,
            **self.variant,
            **self.shared,
        }
