"""What a training loop needs where each rank holds other experts. See docs/training.md."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megamoe._layer import collectives, rescaling, sharding
from megamoe._layer.tensors import LayerTensors

__all__ = ["clip_grad_norm_", "load_optimizer_state_dict", "optimizer_state_dict", "prepare_data_parallel"]


def prepare_data_parallel(model: torch.nn.Module, group: dist.ProcessGroup | None = None) -> set[torch.nn.Parameter]:
    """Averages the experts' gradients over `group`, as FSDP2 does the others', and returns its `ignored_params`.

    Every rank of `group`, which is the world by default, must call. DistributedDataParallel needs no such call.
    """
    _check_model(model)
    if (group := group or dist.group.WORLD) is None:
        raise ValueError("group is None, and there is no default one; call torch.distributed.init_process_group first")
    return {each for layer in sharding.average_gradients(model, group) for each in layer.own_parameters()}


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float) -> torch.Tensor:
    """Scales the gradients so that the whole model's L2 norm is at most `max_norm`, and returns it as it was.

    Every rank must call. PyTorch's own function sees only this rank's experts, so each would scale differently.
    """
    if not (isinstance(max_norm, int | float) and max_norm > 0):
        raise ValueError(f"max_norm is {max_norm!r}; use a positive number")
    owners = _owners(model)
    parts: dict[object, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        layer = owners.get(parameter)
        where = (
            collectives.group_of(layer.buffer, "add up a norm") if layer else getattr(parameter, "device_mesh", None)
        )
        parts.setdefault(where, []).extend([] if parameter.grad is None else [parameter.grad])
    device = next(model.parameters()).device
    norm = torch.stack([_sum_of_squares(each, where, device) for where, each in parts.items()]).sum().sqrt()
    if max_norm < math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in (gradient for each in parts.values() for gradient in each):
            _local(gradient).mul_(factor.to(gradient.device))
        rescaling.accept_gradients()
    return norm


def _sum_of_squares(gradients: list[torch.Tensor], where: object, device: torch.device) -> torch.Tensor:
    squares = [torch.linalg.vector_norm(each, dtype=torch.float32).square() for each in gradients]
    total = sum((each.full_tensor() if hasattr(each, "full_tensor") else each).to(device) for each in squares)
    total = torch.as_tensor(total, dtype=torch.float32, device=device)
    if isinstance(where, dist.ProcessGroup):
        total = total.to(collectives.carrier_of(where, device))
        dist.all_reduce(total, group=where)
    return total.to(device)


def optimizer_state_dict(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's state for torch.distributed.checkpoint, as `megamoe.sharded_state_dict` gives the model's."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    return _with_experts(get_optimizer_state_dict(model, optimizer), model, optimizer, sharding.as_shard)


def load_optimizer_state_dict(model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Takes the result of `optimizer_state_dict`, once a checkpoint has been loaded into it."""
    from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

    set_optimizer_state_dict(model, optimizer, _with_experts(state, model, optimizer, lambda each, _: _local(each)))


def _with_experts(
    state: dict[str, Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    convert: Callable[[torch.Tensor, LayerTensors], torch.Tensor],
) -> dict[str, Any]:
    """A copy in which the tensors that have a slice for each expert are converted."""
    owners, converted = _owners(model), dict(state["state"])
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, name in zip(own["params"], saved["params"], strict=True):
            if parameter in owners and name in converted:
                converted[name] = {
                    key: convert(value, owners[parameter]) if torch.is_tensor(value) and value.dim() else value
                    for key, value in converted[name].items()
                }
    return state | {"state": converted}


def _owners(model: torch.nn.Module) -> dict[torch.Tensor, LayerTensors]:
    _check_model(model)
    return {each: layer for _, layer in sharding.layers_of(model) for each in layer.own_parameters()}


def _check_model(model: torch.nn.Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass the torch.nn.Module, not its parameters")


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
