"""Tokens whose outputs are known. A token's bits do not depend on its batch, so any run of them is a checked call."""

import torch

import megamoe
from megamoe import testing
from megamoe._runtime.checks import Packed, Tokens
from megamoe.formats.packed import select_experts
from megamoe.formats.table import DEFAULT_ENCODING
from megamoe.transports.config import BufferConfig

CLAMP = 10.0
ROUTINGS = ("uniform", "half unused", "skewed", "first rank only", "last rank only", "one expert", "all unused")
_SAMPLE_TOKENS = 256


class Pool:
    """The same on every rank. Each routing has `rows_per_routing` tokens, one routing after another."""

    def __init__(self, config: BufferConfig, device: torch.device, seed: int, encoding: str = DEFAULT_ENCODING) -> None:
        self.encoding = encoding
        generator = torch.Generator(device).manual_seed(seed)
        sizes = config.hidden, config.intermediate_hidden
        self.rows_per_routing = 2 * config.num_max_tokens_per_rank
        parts = [self._make_inputs(routing, config, generator) for routing in ROUTINGS]
        self.inputs = testing.Inputs(*(torch.cat(columns) for columns in zip(*parts, strict=True)))
        self.tokens = config.token_type.quantize(self.inputs.x, config.x_sf_format)
        self.w1, self.w2 = testing.random_experts(config.num_experts, *sizes, generator, encoding)
        self.l1, self.l2 = megamoe.transform_weights_for_mega_moe(self.w1, self.w2, encoding=encoding)
        with megamoe.get_symm_buffer_for_mega_moe(
            None,
            config.num_experts,
            self.rows_per_routing,
            config.num_topk,
            *sizes,
            device,
            token_dtype=config.token_dtype,
        ) as alone:
            outputs = [megamoe.unfused.moe(*part, self.l1, self.l2, alone, activation_clamp=CLAMP) for part in parts]
            alone.check()
        self.expected = torch.cat(outputs)

    def _make_inputs(self, routing: str, config: BufferConfig, generator: torch.Generator) -> testing.Inputs:
        experts, per_rank = config.num_experts, config.num_experts // config.num_ranks
        unused = {"half unused": 0.5, "all unused": 1.0}.get(routing, 0.0)
        inputs = testing.random_inputs(
            self.rows_per_routing, config.hidden, experts, config.num_topk, generator, unused
        )
        ids = inputs.topk_idx
        special = {
            "skewed": ids**3 // experts**2,
            "first rank only": ids % per_rank,
            "last rank only": experts - 1 - ids % per_rank,
            "one expert": torch.full_like(ids, experts // 2),
        }
        return inputs._replace(topk_idx=special.get(routing, ids))

    def error_against_reference(self) -> float:
        sample = slice(None, None, max(1, len(self.expected) // _SAMPLE_TOKENS))
        x, topk_idx, topk_weights = (part[sample] for part in self.inputs)
        rounded = megamoe.reference.moe(
            x, topk_idx, topk_weights, self.w1, self.w2, activation_clamp=CLAMP, encoding=self.encoding, rounded=True
        )
        return testing.relative_error(self.expected[sample], rounded)

    def quantized(self, rows: slice) -> Tokens:
        tokens = self.tokens
        return tokens[rows] if isinstance(tokens, torch.Tensor) else (tokens[0][rows], tokens[1][rows])

    def weights_of(self, buffer: megamoe.SymmBuffer) -> tuple[Packed, Packed]:
        own = slice(buffer.rank * buffer.num_local_experts, (buffer.rank + 1) * buffer.num_local_experts)
        return select_experts(self.l1, own), select_experts(self.l2, own)
