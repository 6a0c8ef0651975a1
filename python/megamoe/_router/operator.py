"""The router as a PyTorch operator, and its gradient. The choice of experts counts as fixed."""

from typing import Any

import torch

from megamoe._router.launch import Outputs, RouterTensors, empty_outputs, run_router
from megamoe._router.rule import Rule, scores_of

_NUM_TENSORS = len(RouterTensors._fields)


@torch.library.custom_op("megamoe::route", mutates_args=())
def _operator(
    x: torch.Tensor,
    gate: torch.Tensor,
    gate_bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
    topk: int,
    scoring: str,
    num_groups: int,
    topk_groups: int,
    renormalize: bool,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tensors = RouterTensors(x, gate, gate_bias, selection_bias, is_padding)
    return run_router(tensors, Rule(topk, scoring, num_groups, topk_groups, renormalize, scale))


@_operator.register_fake
def _(*arguments: Any) -> Outputs:
    x, gate, *_ = arguments
    return empty_outputs(x, gate.shape[0], Rule(*arguments[_NUM_TENSORS:]).topk)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    x, gate, gate_bias = inputs[:3]
    ctx.rule, ctx.bias_dtype = Rule(*inputs[_NUM_TENSORS:]), None if gate_bias is None else gate_bias.dtype
    ctx.save_for_backward(x, gate, output[2], output[0])


def _through_weights(rule: Rule, ids: torch.Tensor, logits: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """From the gradient of the weights to that of the logits."""
    scores = scores_of(logits, rule.scoring)
    chosen, gradient = scores.gather(1, ids), gradient * rule.scale
    if rule.renormalize:
        total = chosen.sum(1, keepdim=True)
        # Times the score, which keeps it finite when the total is tiny.
        shares = chosen / torch.where(total == 0, 1, total)
        of_log = shares * (gradient - (gradient * shares).sum(1, keepdim=True))
    else:
        of_log = chosen * gradient
    of_log = torch.zeros_like(logits).scatter(1, ids, of_log)  # the gradient of each score's logarithm
    if rule.scoring == "softmax":
        return of_log if rule.renormalize else of_log - scores * of_log.sum(1, keepdim=True)
    if rule.scoring == "sigmoid":
        return of_log * torch.sigmoid(-logits)
    softplus = torch.nn.functional.softplus(logits)
    return of_log * logits.sigmoid() / (2 * torch.where(softplus == 0, 1, softplus))


def _backward(ctx: Any, of_logits: torch.Tensor, of_weights: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
    x, gate, ids, logits = ctx.saved_tensors
    is_padding = ids[:, :1] < 0
    gradient = (of_logits + _through_weights(ctx.rule, ids.clamp(min=0), logits, of_weights)).masked_fill(is_padding, 0)
    wants_x, wants_gate, wants_bias = ctx.needs_input_grad[:3]
    return (
        (gradient @ gate.float()).to(x.dtype) if wants_x else None,
        (gradient.T @ x.float().masked_fill(is_padding, 0)).to(gate.dtype) if wants_gate else None,
        gradient.sum(0).to(ctx.bias_dtype) if wants_bias else None,
        *[None] * (len(ctx.needs_input_grad) - 3),
    )


_operator.register_autograd(_backward, setup_context=_keep)


def call_operator(tensors: RouterTensors, rule: Rule) -> Outputs:
    """It checks what the dispatcher would refuse less clearly, or convert."""
    num_experts = tensors.check(for_kernel=False)[2]
    outputs: Outputs = torch.ops.megamoe.route(*tensors, *rule.checked(num_experts))
    return outputs
