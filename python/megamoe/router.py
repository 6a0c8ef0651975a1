"""A router whose choice and weights for a token have the same bits in any batch. See docs/router.md."""

import torch

from megamoe._router.launch import RouterTensors, run_router
from megamoe._router.operator import call_operator
from megamoe._router.rule import Rule, scores_of
from megamoe._runtime.tracing import is_watched


def route(
    x: torch.Tensor,
    gate: torch.Tensor,
    topk: int,
    scoring: str = "softmax",
    selection_bias: torch.Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    *,
    gate_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    return_scores: bool = False,
    return_logits: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Each token's experts, best first, and their weights: int64 and FP32 [tokens, topk], as `moe` takes them.

    `x` is BF16 [tokens, H] and `gate` is [experts, H]. `selection_bias` counts for the choice and not for the
    weights. Only the `topk_groups` best of `num_groups` equal runs of experts take part, and a group's score is the
    sum of its two best. Ties go to the lower id. Tokens for which `is_padding` is true get the id -1.
    All experts' scores, and then their logits, follow as FP32 [tokens, experts] if they are asked for.
    """
    tensors = RouterTensors(x, gate, gate_bias, selection_bias, is_padding)
    rule = Rule(topk, scoring, num_groups, topk_groups, renormalize, scale)
    learns = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (x, gate, gate_bias))
    logits, weights, ids = (call_operator if learns or is_watched() else run_router)(tensors, rule)
    scores = (scores_of(logits, scoring),) if return_scores else ()
    return ids, weights, *scores, *((logits,) if return_logits else ())
