"""Llama 4, which is not on transformers' experts interface. Its routing weight multiplies an expert's input."""

from typing import Any

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from megamoe.integrations._converted import run_layer


class ExpertsView:
    """Shows the experts as a module on that interface would."""

    has_gate = is_transposed = is_concatenated = True
    has_bias, config = False, None

    def __init__(self, experts: Llama4TextExperts) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)

    def _apply_gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, -1)
        activated: torch.Tensor = self._experts.act_fn(gate) * up
        return activated


class ConvertedMoe(Llama4TextMoe):  # type: ignore[misc]
    """Each of a token's slots becomes a token of its own, with one expert and a weight of 1."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, experts = hidden_states.reshape(-1, self.hidden_dim), self.get_submodule("experts")
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        slots, ids = (x[:, None] * weights[..., None]).flatten(0, 1), ids.reshape(-1, 1)
        routed = run_layer(experts, slots, ids, torch.ones_like(ids, dtype=torch.float32))
        return self.shared_expert(x) + routed.unflatten(0, weights.shape).sum(1), logits
