"""Checks that a saved state means the same in the MegaMoE that loads it, before any of it is copied."""

import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megamoe._call.layer_weights import check_shared_weights
from megamoe._layer.tensors import PACKED, LayerTensors
from megamoe._runtime.checks import Packed
from megamoe.failures import OWN_STATE
from megamoe.formats.packed import Description, describe_packed, encoding_of, is_read_in_place

_VOTE_TIMEOUT_S, _POLL_INTERVAL_S = 2.0, 0.002
_votes: weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


def check_slots(layer: LayerTensors, state: dict[str, Any], prefix: str) -> None:
    if (saved := state.get(prefix + "slots")) is None:
        return
    found, own, group = saved.tolist(), layer.own_slots(), layer.buffer.group
    # A loader that fills state_dict() in place has given all ranks the slots of one, which sees nothing amiss.
    is_filled_in_place = saved.data_ptr() == layer.slots.data_ptr() and (saved.is_inference() or saved._version > 0)
    others = _ranks_that_refuse(group, found != own) if group and is_filled_in_place else []
    check_own_slots(found, layer, prefix)
    if others:
        raise ValueError(f"{prefix}slots on rank {others[0]} is another rank's, so the states are mixed. {OWN_STATE}")


def check_own_slots(found: list[int], layer: LayerTensors, prefix: str) -> None:
    if found != (own := layer.own_slots()):
        raise ValueError(
            f"{prefix}slots says that the state starts at slot {found[0]} of {found[1]}, but this rank starts at "
            f"{own[0]} of {own[1]}; load each rank's own state. {OWN_STATE}"
        )


def _ranks_that_refuse(group: dist.ProcessGroup, refuses: bool) -> list[int]:
    """Loading is no collective, so a rank that does not load at about the same time goes unheard."""
    store, vote = group.get_group_store(), next(_votes.setdefault(group, itertools.count()))
    keys = [f"megamoe/slots/{vote}/{rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], "refuses" if refuses else "loads")
    deadline = time.monotonic() + _VOTE_TIMEOUT_S
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_S)
    return [rank for rank, key in enumerate(keys) if store.check([key]) and store.get(key) == b"refuses"]


def _saved(state: dict[str, Any], name: str) -> Packed | None:
    blocks, row_scales = state.get(f"{name}_blocks"), state.get(f"{name}_row_scales")
    if blocks is None or row_scales is None:
        return blocks if is_read_in_place(blocks) else None
    return blocks, row_scales


def _describe(layer: LayerTensors, name: str, packed: Packed) -> Description:
    is_first = name.endswith("l1")
    return describe_packed(f"{name}_blocks with {name}_row_scales", packed, layer.is_gated and is_first)


def make_room(layer: LayerTensors, state: dict[str, Any], prefix: str, has_loaded: bool) -> dict[str, Packed]:
    """For a layer that was made empty: zeros for what its arguments could not say of the state.

    That is a shared expert, and for the first state, which of its encoding's layouts it has.
    """
    room = {}
    for name in PACKED:
        own, saved = getattr(layer, f"{name}_weights"), _saved(state, prefix + name)
        if saved is None:
            continue
        shape, packing = _describe(layer, prefix + name, saved)
        if own is not None:
            wanted = _describe(layer, name, own)
            if has_loaded or encoding_of(saved) != encoding_of(own) or shape != wanted.shape or packing == wanted[1]:
                continue
        room[name] = shape.zeros(layer.buffer.device, packing)
    if layer.shared_l1_blocks is None and {"shared_l1", "shared_l2"} & set(room):
        check_shared_weights(room.get("shared_l1"), room.get("shared_l2"), layer.buffer, layer.is_gated)
    return room


def check_weights(layer: LayerTensors, state: dict[str, Any], prefix: str, room: dict[str, Packed]) -> None:
    if any([_check_packed(layer, state, prefix, name, room) for name in PACKED]):
        for name in ("l1_bias", "l2_bias", "placement", *(() if "shared_l1" in room else ["shared_l1_blocks"])):
            _check_both_have(layer, state, prefix, name)


def _check_packed(layer: LayerTensors, state: dict[str, Any], prefix: str, name: str, room: dict[str, Packed]) -> bool:
    """Returns whether the state and the layer both have it."""
    key, own, saved = f"{prefix}{name}_blocks", getattr(layer, f"{name}_weights"), _saved(state, prefix + name)
    if own is None or key not in state:
        return False
    if saved is None and isinstance(own, torch.Tensor):
        if state[key].dtype != (dtype := getattr(layer, f"{name}_blocks").dtype):  # Loading would round it in silence.
            raise TypeError(f"{key} has dtype {state[key].dtype} but the layer's is {dtype}; load a state that fits")
        return True
    if saved is None:
        return False
    found, wanted = _describe(layer, prefix + name, saved), _describe(layer, name, room.get(name, own))
    if encoding_of(saved) != encoding_of(own):
        raise ValueError(
            f"{key} is {encoding_of(saved)} but the layer's is {encoding_of(own)}; make the layer from the state's own "
            f"tensors, or an empty one with {'shared_' * name.startswith('shared')}encoding={encoding_of(saved)!r}"
        )
    if found.shape != wanted.shape:
        raise ValueError(f"{key} holds {found.shape} but the layer needs {wanted.shape}; load a state that fits")
    if found.packing != wanted.packing:
        raise ValueError(
            f"{key} is {found.packing} but the layer's is {wanted.packing}; "
            "make the layer from the state's own tensors, or load it into a new empty one"
        )
    return True


def _check_both_have(layer: LayerTensors, state: dict[str, Any], prefix: str, name: str) -> None:
    if (prefix + name in state) != (getattr(layer, name) is not None):
        remedy = f'{name}=state["{prefix}{name}"]' if prefix + name in state else f"{name}=None"
        if name.startswith("shared"):
            remedy = f"{'the' if prefix + name in state else 'no'} shared_l1_weights and shared_l2_weights"
        raise ValueError(f"only one of the state and the layer has {prefix}{name}; make it with {remedy}")
