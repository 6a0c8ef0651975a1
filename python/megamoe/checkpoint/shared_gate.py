"""A layer whose shared expert has a gate of its own, as in Qwen's models."""

from typing import Any

import torch

from megamoe._runtime.checks import Tokens, check_tokens
from megamoe.buffer import SymmBuffer
from megamoe.module import MegaMoE


class MegaMoEWithSharedGate(MegaMoE):
    """Unless a call passes `shared_gate`, that is sigmoid(x . shared_gate_weight)."""

    shared_gate_weight: torch.Tensor

    def __init__(self, buffer: SymmBuffer, shared_gate_weight: torch.Tensor, **keywords: Any) -> None:
        super().__init__(buffer, **keywords)
        with torch.inference_mode(False):
            self.register_buffer("shared_gate_weight", shared_gate_weight.to(buffer.device, torch.float32, copy=True))

    def forward(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if shared_gate is None:
            if not isinstance(x, torch.Tensor):
                raise TypeError(
                    "x is quantized, and this layer gates its shared expert; pass shared_gate, or BF16 tokens"
                )
            check_tokens("x", x, self.buffer.hidden, self.buffer.device)
            # The order of a matmul's sum depends on the batch. In float64, that does not reach FP32's bits.
            shared_gate = (x.detach().double() @ self.shared_gate_weight.double()).sigmoid().float()
        return super().forward(x, topk_idx, topk_weights, out=out, shared_gate=shared_gate)
