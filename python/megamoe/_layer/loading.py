"""Checks that a saved state means the same in the MegaMoE that loads it, before any of it is copied."""

import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from megamoe._call.checks import check_shared_weights
from megamoe._layer.tensors import PACKED, LayerTensors
from megamoe._runtime.checks import Pair
from megamoe.failures import OWN_STATE
from megamoe.formats.packed import encoding_of, packed_shape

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


def saved_pair(state: dict[str, Any], name: str) -> Pair | None:
    keys = f"{name}_blocks", f"{name}_row_scales"
    return (state[keys[0]], state[keys[1]]) if keys[0] in state and keys[1] in state else None


def room_for_shared_expert(layer: LayerTensors, state: dict[str, Any], prefix: str) -> dict[str, Pair]:
    """Zeros in the shape of the state's shared expert, if it has one."""
    pairs = {name: saved_pair(state, prefix + name) for name in ("shared_l1", "shared_l2")}
    room = {
        name: packed_shape(prefix + name, pair).zeros(layer.buffer.device, encoding_of(pair))
        for name, pair in pairs.items()
        if pair is not None
    }
    if room:
        check_shared_weights(room.get("shared_l1"), room.get("shared_l2"), layer.buffer)
    return room


def check_weights(layer: LayerTensors, state: dict[str, Any], prefix: str, gains_shared_expert: bool) -> None:
    if any([_check_pair(layer, state, prefix, name) for name in PACKED]):
        for name in ("l1_bias", "l2_bias", "placement", *(() if gains_shared_expert else ["shared_l1_blocks"])):
            _check_both_have(layer, state, prefix, name)


def _check_pair(layer: LayerTensors, state: dict[str, Any], prefix: str, name: str) -> bool:
    """Returns whether the state and the layer both have it."""
    key, own, saved = f"{prefix}{name}_blocks", getattr(layer, f"{name}_weights"), saved_pair(state, prefix + name)
    if own is None or saved is None:
        return False
    found, wanted = packed_shape(f"{key} with {prefix}{name}_row_scales", saved), packed_shape(name, own)
    if found != wanted:
        raise ValueError(f"{key} holds {found} but the layer needs {wanted}; load a state that fits")
    if encoding_of(saved) != encoding_of(own):
        raise ValueError(
            f"{key} is {encoding_of(saved)} but the layer's is {encoding_of(own)}; "
            f"make the layer from the state's own tensors, or an empty one with encoding={encoding_of(saved)!r}"
        )
    return True


def _check_both_have(layer: LayerTensors, state: dict[str, Any], prefix: str, name: str) -> None:
    if (prefix + name in state) != (getattr(layer, name) is not None):
        remedy = f'{name}=state["{prefix}{name}"]' if prefix + name in state else f"{name}=None"
        if name.startswith("shared"):
            remedy = f"{'the' if prefix + name in state else 'no'} shared_l1_weights and shared_l2_weights"
        raise ValueError(f"only one of the state and the layer has {prefix}{name}; make it with {remedy}")
