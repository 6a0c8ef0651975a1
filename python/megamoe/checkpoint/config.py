"""A model's config.json, whatever its family calls each key."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from megamoe.checkpoint.families import family_of
from megamoe.checkpoint.folder import CheckpointError, Folder, read_json

_NESTS = ("thinker_config", "llm_config", "language_config", "text_config")

# Within each, a more specific key comes first.
NUM_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
TOPK = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
HIDDEN = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size")
INTERMEDIATE = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "moe_ffn_hidden_size",
    "expert_ffn_hidden_size",
    "intermediate_size",
)
SHARED_INTERMEDIATE = (
    "shared_expert_intermediate_size",
    "shared_experts_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
NUM_SHARED = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_NUM_PREDICTING = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers", "num_mtp_layers")
_PLAIN_SUM = {"shared_expert_combination_strategy": "sum", "shared_expert_sink": False}
_SYNONYMS = (NUM_EXPERTS, TOPK, NUM_SHARED)
_MOST_LAYERS = 1 << 12

_LAYER_KINDS = ("mlp_layer_types", "layers_block_type", "hybrid_override_pattern", "moe_layer_freq")
_HAS_EXPERTS = ("sparse", "moe", "hash_moe", "E", 1)
_LAYER_NUMBERS = ("moe_layers", "moe_layers_enum")


def words_of(key: str) -> set[str]:
    return set(re.findall(r"[a-z]+", key.lower()))


class Entry(NamedTuple):
    key: str
    value: Any

    def __str__(self) -> str:
        text = repr(self.value)
        return f"{self.key} = {text if len(text) <= 80 else text[:77] + '...'}"


class Config:
    """It may be empty, or lack any key: a method then returns None, and the tensors are left to say."""

    def __init__(self, folder: Folder) -> None:
        self.file = folder.path / "config.json"
        self.values = outer = read_json(self.file) if self.file.is_file() else {}
        for nest in _NESTS:
            self.values = self.values | self.mapping(nest)
        self.model_type = outer.get("model_type") or self.values.get("model_type")
        self.family = family_of(self.model_type, self.values.get("model_type"))
        self.quantization = self.mapping("quantization_config") or self.mapping("quantization_config", outer)

    def error(self, entry: Entry, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file} has {entry}, {problem}")

    def check_family(self) -> None:
        if self.family.refusal:
            raise self.error(Entry("model_type", self.model_type), self.family.refusal)

    def mapping(self, key: str, within: Mapping[str, Any] | None = None) -> dict[str, Any]:
        value = (self.values if within is None else within).get(key) or {}
        if not isinstance(value, dict):
            raise self.error(Entry(key, value), "where an object belongs; correct it")
        return value

    def of_layer(self, layer: int | None) -> dict[str, Any]:
        overrides = self.mapping("per_layer_config")
        own = next((key for key in overrides if key.isdecimal() and int(key) == layer), "")
        return {**self.family.defaults, **self.values, **self.mapping(own, overrides)}

    def entry(self, keys: tuple[str, ...], layer: int | None = None) -> Entry | None:
        """The first of these keys that is there. A list has a value for each layer."""
        values = self.of_layer(layer)
        found = [Entry(key, values[key]) for key in keys if values.get(key) is not None]
        for other in found[1:] if keys in _SYNONYMS else ():
            if other.value != found[0].value:
                raise self.error(found[0], f"but also {other}; delete the wrong one")
        if not found or not isinstance(found[0].value, list):
            return next(iter(found), None)
        key, each = found[0]
        if layer is not None and layer < len(each):
            return Entry(f"{key}[{layer}]", each[layer])
        if self.predicts(layer):
            return None
        raise self.error(found[0], f"which has no value for layer {layer}; give one for each layer")

    def count(self, keys: tuple[str, ...], layer: int | None = None, least: int = 1) -> Entry | None:
        entry = self.entry(keys, layer)
        if entry is not None and (type(entry.value) is not int or entry.value < least):
            raise self.error(entry, f"where an integer of at least {least} belongs; correct it")
        return entry

    def number(self, keys: tuple[str, ...], layer: int | None = None, least: int = 1) -> int | None:
        entry = self.count(keys, layer, least)
        return None if entry is None else int(entry.value)

    def shared_intermediate(self, layer: int | None) -> int | None:
        """Of all shared experts together, since they are stored as one. It is 0 if there are none."""
        count, own = self.number(NUM_SHARED, layer, 0), self.number(SHARED_INTERMEDIATE, layer, 0)
        if count == 0 or own is not None:
            return 0 if count == 0 else own
        routed = self.number(INTERMEDIATE, layer)
        return None if count is None or routed is None else count * routed

    def weighs_shared_expert(self) -> Entry | None:
        """A key that says that its output is not simply added to the routed experts'."""
        found = (Entry(key, self.values.get(key, plain)) for key, plain in _PLAIN_SUM.items())
        return next((entry for entry in found if entry.value != _PLAIN_SUM[entry.key]), None)

    @property
    def num_layers(self) -> int | None:
        """Without those that predict further tokens."""
        key = "num_hidden_layers"
        kinds = next((each for name in _LAYER_KINDS if isinstance(each := self.values.get(name), (list, str))), None)
        count = self.values.get(key, kinds and len(kinds))
        if count is not None and (type(count) is not int or not 0 < count <= _MOST_LAYERS):
            raise self.error(Entry(key, count), f"where an integer from 1 to {_MOST_LAYERS} belongs; correct it")
        return count

    def predicts(self, layer: int | None) -> bool:
        """Whether it is one of those after the last, which predict further tokens."""
        return layer is not None and self.num_layers is not None and layer >= self.num_layers

    def may_have_experts(self, layer: int) -> bool:
        if not self.predicts(layer):
            return layer in (self.moe_layers() or ())
        # Users turn prediction off with a count of 0, and keep its weights. Any other count is a limit.
        most = max(self.number((key,), least=0) or 0 for key in _NUM_PREDICTING)
        return not self.predicts(layer - most) if most else any(key in self.values for key in _NUM_PREDICTING)

    def moe_layers(self) -> list[int] | None:
        """Those that no key calls dense."""
        if self.num_layers is None:
            return None
        layers = range(self.num_layers)
        for key in _LAYER_KINDS:
            kinds = self.values.get(key)
            if isinstance(kinds, (list, str)) and any(kind in _HAS_EXPERTS for kind in kinds):
                return [layer for layer, kind in zip(layers, kinds, strict=False) if kind in _HAS_EXPERTS]
        for key in _LAYER_NUMBERS:
            if (listed := self._layer_numbers(key)) is not None:
                return [layer for layer in layers if layer in listed]
        first = self.number(("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"), least=0) or 0
        step = self.number(("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval")) or 1
        period = self.number(("expert_layer_period", "moe_layer_freq")) or 1
        offset, dense = self.number(("expert_layer_offset",), least=0) or 0, self._layer_numbers("mlp_only_layers")
        spaced = (layer for layer in layers[first:] if (layer + 1) % step == 0 and layer % period == offset)
        return [layer for layer in spaced if layer not in (dense or ())]

    def _layer_numbers(self, key: str) -> set[int] | None:
        if (listed := self.values.get(key)) is None:
            return None
        try:
            return {int(each) for each in (listed.split(",") if isinstance(listed, str) else listed)}
        except (TypeError, ValueError):
            raise self.error(Entry(key, listed), "where a list of layers belongs; correct it") from None
