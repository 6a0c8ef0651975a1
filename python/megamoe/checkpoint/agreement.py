"""Checks that a checkpoint's files hold the model that its config describes."""

from collections.abc import Iterable

from megamoe.checkpoint.config import HIDDEN, INTERMEDIATE, NUM_EXPERTS, Config
from megamoe.checkpoint.folder import CheckpointError
from megamoe.checkpoint.layouts import StoredLayer
from megamoe.checkpoint.names import dense_layers, is_under_mtp, layer_number
from megamoe.checkpoint.shards import Shards

_REMEDY = "download every file, and use the config that was saved with them"


def check_layers(config: Config, shards: Shards, layers: Iterable[str]) -> None:
    """Families have keys of their own for dense layers, so one that is there with a dense block is not missing."""
    numbers = {name: layer_number(name, None) for name in layers if not is_under_mtp(name)}
    if (expected := config.moe_layers()) is None or None in numbers.values() or not numbers:
        return
    missing = set(expected) - set(numbers.values())
    if missing and shards.is_whole_model and (missing := missing - dense_layers(shards.files, next(iter(numbers)))):
        raise CheckpointError(
            f"{config.file} describes {config.num_layers} layers, {len(expected)} with experts, but {shards.source} "
            f"has no experts for layer {min(missing)}; {_REMEDY}"
        )
    for name, number in numbers.items():
        if number is not None and not config.may_have_experts(number):
            raise CheckpointError(
                f"{shards.source} has experts in {name}, but {config.file} describes {config.num_layers} layers, and "
                f"gives that one none; {_REMEDY}"
            )


def check_sizes(config: Config, layer: StoredLayer, number: int | None) -> None:
    if layer.names.is_shared:
        found, stated = layer.sizes.intermediate_hidden, config.shared_intermediate(number)
        if stated not in (None, found):
            raise CheckpointError(
                f"{layer.where()} has I = {found}, but {config.file} gives the shared expert {stated}; {_REMEDY}"
            )
        return
    for keys, what, found in zip((NUM_EXPERTS, HIDDEN, INTERMEDIATE), ("E", "H", "I"), layer.sizes, strict=True):
        if (entry := config.count(keys, number)) is not None and entry.value != found:
            said = f"{found} experts" if what == "E" else f"{what} = {found}"
            raise config.error(entry, f"but the layer of {layer.where()} has {said}; {_REMEDY}")
