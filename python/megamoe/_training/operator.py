"""Ties a call's output to its backward pass, as two PyTorch operators, so that compilers see both.

The output itself comes from the same call as in inference.
"""

from typing import Any, NamedTuple

import torch

from megamoe._call.activation import Activation
from megamoe._call.identity import Identity
from megamoe._call.layer_weights import LayerWeights
from megamoe._runtime.checks import Inputs, Tokens
from megamoe._training.backward import run_backward
from megamoe.buffer import SymmBuffer, buffer_numbered
from megamoe.formats.packed import is_read_in_place
from megamoe.transports.protocol import BackwardBatch

# What may need a gradient. It is the first of the tensors that both operators take after their first.
_SOURCES = ("x", "topk_weights", *LayerWeights._fields, "anchor")
_TENSORS = (*_SOURCES, "topk_idx", "slots", "placement")
_ARGUMENTS = ", ".join(f"Tensor? {name}" for name in _TENSORS) + (
    ", SymInt buffer_number, SymInt tag, SymInt ordinal, SymInt num_logical_experts"
    ", str activation, float? clamp, float alpha, float beta"
)


class Learner(NamedTuple):
    """What a trainable layer differentiates."""

    weights: LayerWeights  # before any rounding to BF16, so that no call keeps a copy of them
    anchor: torch.Tensor | None  # It needs a gradient, so that a rank joins the backward pass if nothing else does.


def has_backward(x: Tokens, topk_weights: torch.Tensor, weights: LayerWeights, learner: Learner | None) -> bool:
    """Whether a gradient is needed, and can be given."""
    if not (is_read_in_place(weights.l1) and is_read_in_place(weights.l2) and isinstance(x, torch.Tensor)):
        return False
    if not all(each is None or is_read_in_place(each) for each in (weights.shared_l1, weights.shared_l2)):
        return False
    own = weights if learner is None else (*learner.weights, learner.anchor)
    return _any_needs_gradient(x, topk_weights, *own)


def _any_needs_gradient(*arguments: object) -> bool:
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments)


def attach_backward(
    y: torch.Tensor,
    inputs: Inputs,
    learner: Learner,
    buffer: SymmBuffer,
    activation: Activation,
    identity: Identity,
) -> torch.Tensor:
    (x, topk_idx, topk_weights), weights = inputs, learner.weights
    anchor = None if _any_needs_gradient(x, topk_weights, *weights) else learner.anchor
    tensors = x, topk_weights, *weights, anchor, topk_idx, identity.slots, identity.placement
    numbers = buffer.number, identity.tag, identity.ordinal, identity.num_logical_experts
    result: torch.Tensor = torch.ops.megamoe.attach_backward(y, *tensors, *numbers, *activation[:4])
    return result


@torch.library.custom_op("megamoe::attach_backward", mutates_args=(), schema=f"(Tensor y, {_ARGUMENTS}) -> Tensor")
def _attach(y: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return y.clone()


@_attach.register_fake
def _(y: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return torch.empty_like(y)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    tensors, ctx.options = inputs[1 : 1 + len(_TENSORS)], inputs[1 + len(_TENSORS) :]
    # Frozen weights may have been loaded in inference mode, and autograd saves no such tensor.
    ctx.unsaved = [each if each is not None and each.is_inference() else None for each in tensors]
    ctx.save_for_backward(*(each if kept is None else None for each, kept in zip(tensors, ctx.unsaved, strict=True)))
    if type(number := ctx.options[0]) is int:
        ctx.buffer = buffer_numbered(number)  # which keeps it alive


def _differentiate(ctx: Any, of_y: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    tensors = [saved if kept is None else kept for saved, kept in zip(ctx.saved_tensors, ctx.unsaved, strict=True)]
    wanted = list(ctx.needs_input_grad[1 : 1 + len(_SOURCES)])
    gradients = iter(torch.ops.megamoe.moe_backward(of_y, wanted, *tensors, *ctx.options))
    return tuple(
        next(gradients) if is_needed and index else None for index, is_needed in enumerate(ctx.needs_input_grad)
    )


_attach.register_autograd(_differentiate, setup_context=_keep)


@torch.library.custom_op(
    "megamoe::moe_backward", mutates_args=(), schema=f"(Tensor of_y, bool[] wanted, {_ARGUMENTS}) -> Tensor[]"
)
def _backward(of_y: torch.Tensor, wanted: list[bool], *arguments: Any) -> list[torch.Tensor]:
    """Returns the gradient of each source that is wanted."""
    own = dict(zip(_TENSORS, arguments, strict=False))
    number, tag, ordinal, num_logical_experts, *activation = arguments[len(_TENSORS) :]
    names = [name for name, is_wanted in zip(_SOURCES, wanted, strict=True) if is_wanted]
    gradients = run_backward(
        BackwardBatch(own["x"], of_y, own["topk_idx"], own["topk_weights"]),
        LayerWeights(*(own[name] for name in LayerWeights._fields)).multiplied(),
        set(names),
        buffer_numbered(number),
        Activation(*activation),
        Identity(tag, ordinal, own["slots"], own["placement"], num_logical_experts),
    )
    if "anchor" in names:
        gradients["anchor"] = torch.zeros_like(own["anchor"])
    return [gradients[name].to(own[name].dtype).contiguous().view(own[name].shape) for name in names]


@_backward.register_fake
def _(of_y: torch.Tensor, wanted: list[bool], *arguments: Any) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each, is_wanted in zip(arguments, wanted, strict=False) if is_wanted]


def _refuse_second_order(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("megamoe has no gradient of a gradient; megamoe.reference.moe, in plain PyTorch, has one")


_backward.register_autograd(_refuse_second_order)
