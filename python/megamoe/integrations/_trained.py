"""Lets `save_pretrained` write a model whose experts are megamoe's parameters, as transformers would its own."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from megamoe._layer import collectives
from megamoe._runtime import groups
from megamoe.integrations._experts_module import StoredLayout
from megamoe.module import MegaMoE

Layers = dict[str, tuple[MegaMoE, StoredLayout]]  # by the name of the experts module


def keep_saving(model: Any, layers: Layers) -> None:
    vars(model)["save_pretrained"] = partial(_save_pretrained, model, layers)


def _save_pretrained(
    model: Any,
    layers: Layers,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *arguments: Any,
    **options: Any,
) -> None:
    """Every rank must call. The first gathers the experts in host memory, and writes."""
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint=True would mix the ranks' experts; use megamoe.sharded_state_dict")
    buffer = next(iter(layers.values()))[0].buffer
    group = collectives.group_of(buffer, "gather the experts")
    state: dict[str, Any] = {}
    for name, tensor in (model.state_dict() if state_dict is None else state_dict).items():
        state[name] = tensor.full_tensor().cpu() if isinstance(tensor, DTensor) else tensor
    for name, (_, layout) in layers.items():
        prefix = f"{name}.megamoe."
        own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        for ours, theirs in layout.names.items():
            if (whole := _gather(own[ours], group, buffer.device)) is not None:
                state[f"{name}.{theirs}"] = layout.as_stored(theirs, whole).to(state[f"{name}.{theirs}"].dtype)

    def write() -> None:
        if buffer.rank == 0:
            type(model).save_pretrained(model, save_directory, is_main_process, state, *arguments, **options)

    groups.on_every_rank(group, write, buffer.device, step_name="saving")


def _gather(own: torch.Tensor, group: dist.ProcessGroup | None, device: torch.device) -> torch.Tensor | None:
    if group is None:
        return own.cpu()
    own = own.to(collectives.carrier_of(group, device))
    whole = own.new_empty((group.size(), *own.shape)) if group.rank() == 0 else None
    dist.gather(own, None if whole is None else list(whole), group=group, group_dst=0)
    return None if whole is None else whole.flatten(0, 1).cpu()
