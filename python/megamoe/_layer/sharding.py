"""Tells PyTorch's distributed tools that a layer's experts differ from rank to rank."""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from megamoe._layer import collectives
from megamoe._layer.averaging import Averaging, find_replicas
from megamoe._layer.tensors import SHARDED, LayerTensors
from megamoe._runtime import groups

_PARTS = "layer_with_"
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."  # which leaves itself out of the state's names
_OPTIONAL = {"l1_bias": "l1_bias", "l2_bias": "l2_bias", "placement": "placement", "shared_l1_blocks": "shared_expert"}


def sharded_state_dict(model: torch.nn.Module, process_group: dist.ProcessGroup | None = None) -> dict[str, Any]:
    """`model.state_dict()` for torch.distributed.checkpoint: each layer's experts are DTensors over its ranks.

    They are views, so loading into them fills the model, on any number of ranks. Every rank of `process_group`, the
    one given to the checkpoint's `save` or `load`, must call.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module, not its state")
    state = model.state_dict()
    layers = {prefix.replace(_CHECKPOINT_WRAPPER, ""): layer for prefix, layer in layers_of(model)}
    if layers and not all(prefix + "slots" in state for prefix in layers):
        raise ValueError("model is a wrapper that renames its state; pass the module that it wraps")
    if dist.is_initialized():
        _compare_placements(layers, process_group or dist.group.WORLD)
    for prefix, layer in layers.items():
        state[prefix + "slots"] = torch.tensor([0, layer.buffer.num_experts], device="cpu")
        state[prefix + _parts_key(layer)] = torch.ones(1, dtype=torch.uint8, device="cpu")
        for key in (prefix + name for name in SHARDED if prefix + name in state):
            state[key] = as_shard(state[key], layer)
    return state


def as_shard(tensor: torch.Tensor, layer: LayerTensors) -> torch.Tensor:
    """A view of a tensor that has a slice for each of this rank's experts, as its part of one for all."""
    from torch.distributed.tensor import DTensor, Shard

    group = collectives.group_of(layer.buffer, "shard its state")
    return DTensor.from_local(tensor, DeviceMesh.from_group(group, tensor.device.type), [Shard(0)]) if group else tensor


def _parts_key(layer: LayerTensors) -> str:
    """A load skips what the target has no key for. With the parts in a key's name, it fails instead."""
    parts = [word for name, word in _OPTIONAL.items() if getattr(layer, name) is not None]
    return _PARTS + ("_and_".join(parts) or "routed_experts_only")


def layers_of(model: torch.nn.Module) -> Iterator[tuple[str, LayerTensors]]:
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, LayerTensors):
            yield name and f"{name}.", module


def _compare_placements(layers: dict[str, LayerTensors], group: dist.ProcessGroup | None) -> None:
    """A checkpoint takes each shard from any one of the replicas of a model."""
    own = {prefix: layer.placement.tolist() for prefix, layer in layers.items() if layer.placement is not None}
    seen: dict[str, list[int]] = {}
    for rank, theirs in enumerate(groups.gather(group, own, next((e.buffer.device for e in layers.values()), None))):
        for prefix, placement in theirs.items():
            if seen.setdefault(prefix, placement) != placement:
                raise ValueError(
                    f"{prefix}placement on rank {rank} differs from an earlier rank's, so one checkpoint would mix "
                    "their experts; move them alike, or save each replica with its own process_group"
                )


def unshard(layer: LayerTensors, state: dict[str, Any], prefix: str) -> None:
    """Turns a layer's part of a sharded state into this rank's own. Any other state is left alone."""
    mark = next((key for key in state if key.startswith(prefix + _PARTS)), None)
    if mark is None:
        return
    from torch.distributed.tensor import DTensor

    del state[mark]
    for key in (prefix + name for name in SHARDED if prefix + name in state):
        if isinstance(state[key], DTensor):
            state[key] = state[key].to_local()
        elif len(state[key]) == layer.buffer.num_experts:  # The checkpoint was joined into one file.
            state[key] = state[key].chunk(layer.buffer.num_ranks)[layer.buffer.rank]
    state[prefix + "slots"] = torch.tensor(layer.own_slots(), device=layer.buffer.device)


@functools.cache
def watch_for_data_parallel() -> None:
    """DistributedDataParallel asks only the outermost module what not to broadcast, and we do not own that one."""
    torch.nn.modules.module.register_module_module_registration_hook(_keep_own_experts)


def _keep_own_experts(parent: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or model is None:
        return
    replicas = dist.get_process_group_ranks(parent.process_group)
    for prefix, layer in layers_of(model):
        if layer.shares_ranks_with(replicas):
            # It looks for the outermost module's own parameters under a leading dot.
            names = product((prefix, prefix or "."), (*SHARDED, "slots", "placement", "recv_stats"))
            parent.parameters_to_ignore.update(map("".join, names))
    average_gradients(model, parent.process_group)


def average_gradients(model: torch.nn.Module, group: dist.ProcessGroup) -> list[LayerTensors]:
    """For the trainable layers whose experts are spread over ranks of `group`, which it returns."""
    ranks, replicas = dist.get_process_group_ranks(group), {}
    layers = [layer for _, layer in layers_of(model) if layer.trainable and layer.shares_ranks_with(ranks)]
    for layer in layers:
        own = layer.buffer.group
        assert own is not None
        if own not in replicas:
            replicas[own] = find_replicas(own, group, layer.buffer.device)
        layer.averaging = layer.averaging or Averaging()
        layer.averaging.num_ranks, layer.averaging.replicas = len(ranks), replicas[own]
        layer.follow_parameters()
    return layers
