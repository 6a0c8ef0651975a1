"""For a call that has no backward pass. Its forward pass works in any mode, and asking for its gradient raises."""

from typing import Any

import torch
from torch.autograd import forward_ad

from megamoe._runtime.checks import Tokens


@torch.library.custom_op("megamoe::no_gradient", mutates_args=())
def _no_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """An operator, so that it raises when a compiled backward pass runs, and not when it is traced."""
    raise RuntimeError(
        "with quantized weights, or outside megamoe.moe and MegaMoE, megamoe is for inference, and has no gradient; "
        "to train, give one of those two BF16 tensors for all experts, the shared one too. "
        "Otherwise detach the output, or run it under torch.no_grad()"
    )


@_no_gradient.register_fake
def _(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.new_empty(())


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(*(source for source in sources if source is not y))
        if torch.compiler.is_compiling():
            return y.clone()
        context.mark_dirty(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refusal = torch.ops.megamoe.no_gradient(gradient)
        return None, *(refusal.to(source.dtype).expand_as(source) for source in context.saved_tensors)


def refuse_gradient(y: torch.Tensor, x: Tokens, *others: Any) -> torch.Tensor:
    """Returns y, tied to the inputs that need a gradient. Without that, a residual path would hide the missing part."""
    if not torch.is_grad_enabled():
        return y
    inputs = (x, *others) if isinstance(x, torch.Tensor) else (*x, *others)
    sources = [tensor for tensor in inputs if tensor is not None and getattr(tensor, "requires_grad", False)]
    if not sources or (y.requires_grad and y.is_leaf):  # PyTorch lets nothing mark such a y as written.
        return y
    result: torch.Tensor = _Forward.apply(y, *sources)
    return result


def refuse_tangents(*arguments: Any) -> None:
    """Forward-mode differentiation would take the output for a constant."""
    for each in arguments:
        if isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError("megamoe has no forward-mode gradient; use backward(), or torch.autograd.grad")
