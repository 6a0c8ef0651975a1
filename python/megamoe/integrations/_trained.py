"""Writes and reads a model whose experts are megamoe's parameters, in the files of an ordinary one."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from megamoe._layer import collectives
from megamoe._runtime import groups
from megamoe.buffer import SymmBuffer
from megamoe.integrations._experts_module import StoredLayout, find_experts
from megamoe.module import MegaMoE


class TrainedLayer(NamedTuple):
    layer: MegaMoE
    layout: StoredLayout
    shared_names: dict[str, list[str]]  # of the model's tensors that a fused shared expert joins, by MegaMoE's


Layers = dict[str, TrainedLayer]  # by the name of the experts module


def keep_saving(model: Any, layers: Layers) -> None:
    vars(model).update(megamoe_trained=layers, save_pretrained=partial(_save_pretrained, model))


def trained_layers(model: torch.nn.Module) -> Layers:
    """Empty unless this is the very module that was converted. A wrapper may pass attributes on, but not its files."""
    layers: Layers = vars(model).get("megamoe_trained", {})
    return layers


def first_buffer(model: torch.nn.Module) -> SymmBuffer:
    """All of a model's have the same group."""
    return next(iter(trained_layers(model).values())).layer.buffer


def load_pretrained(model: Any, folder: str) -> None:
    """Through a second model on the host, since only `from_pretrained` knows a family's stored names."""
    own, layers = model.state_dict(), trained_layers(model)
    saved = _open(model, folder, model.dtype)
    if any(own[name].dtype.itemsize > each.dtype.itemsize for name, each in saved.named_parameters() if name in own):
        saved = _open(model, folder, torch.float32)
    state = saved.state_dict()
    for experts in find_experts(saved, first_buffer(model).num_topk):
        layer, layout, shared_names = layers[experts.name]
        first = layer.own_slots()[0]
        rows = slice(first, first + layer.buffer.num_local_experts)
        for ours, theirs in layout.names.items():
            del state[f"{experts.name}.{theirs}"]
            key = f"{experts.name}.megamoe.{ours}"
            state[key] = experts.read(theirs, rows, experts.device).to(own[key].dtype)
        for ours, parts in shared_names.items():
            key = f"{experts.name}.megamoe.{ours}"
            state[key] = torch.cat([state.pop(part) for part in parts])[None].to(own[key].dtype)
    model.load_state_dict(own | state)


def _open(model: Any, folder: str, dtype: torch.dtype) -> Any:
    saved, report = type(model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{folder} lacks {len(missing)} tensors, first {missing[0]}; name a checkpoint of this model")
    return saved


def _save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *arguments: Any,
    **options: Any,
) -> None:
    """Every rank must call. The first gathers the experts in host memory, and writes."""
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint=True would mix the ranks' experts; use megamoe.sharded_state_dict")
    layers, buffer = trained_layers(model), first_buffer(model)
    group = collectives.group_of(buffer, "gather the experts")
    state: dict[str, Any] = {}
    for name, tensor in (model.state_dict() if state_dict is None else state_dict).items():
        state[name] = tensor.full_tensor().cpu() if isinstance(tensor, DTensor) else tensor
    for name, (_, layout, shared_names) in layers.items():
        prefix = f"{name}.megamoe."
        own = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        for ours, theirs in layout.names.items():
            if (whole := _gather(own[ours], group, buffer.device)) is not None:
                state[f"{name}.{theirs}"] = layout.as_stored(theirs, whole).to(state[f"{name}.{theirs}"].dtype)
        for ours, parts in shared_names.items():
            state |= zip(parts, map(torch.clone, own[ours][0].cpu().chunk(len(parts))), strict=True)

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
