"""Warns when the experts' gradients are rescaled between a backward pass and a step, as PyTorch's clipping does.

Whether every rank used the same factor would take a wait for all of them to find out, so this cannot raise.
"""

import functools
import warnings

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

_versions = WeakIdKeyDictionary()  # of each parameter's gradient, as it was last accepted


def watch(parameter: torch.Tensor) -> RemovableHandle:
    _watch_optimizers()
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(_note)
    return handle


def accept_gradients() -> None:
    """After a change that is the same on every rank."""
    for parameter in list(_versions):
        _note(parameter)


def _note(parameter: torch.Tensor) -> None:
    if not torch.compiler.is_compiling() and parameter.grad is not None:
        _versions[parameter] = parameter.grad._version


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: object) -> None:
    if torch.compiler.is_compiling():
        return
    was_changed = any(each.grad is not None and each.grad._version != seen for each, seen in _versions.items())
    _versions.clear()
    if was_changed:
        warnings.warn(
            "the experts' gradients were changed after the backward pass. If torch.nn.utils.clip_grad_norm_ did it, "
            "each rank used another norm, and the model's replicas are drifting apart; use "
            "megamoe.training.clip_grad_norm_. A factor that is the same on every rank does no harm",
            stacklevel=3,
        )
