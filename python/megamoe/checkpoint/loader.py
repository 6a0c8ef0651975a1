"""From a checkpoint's tensors to packed layers."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from megamoe import reference
from megamoe._call.activation import Activation
from megamoe._call.checks import check_buffer, check_room_for
from megamoe._runtime.checks import FLOATS, Packed, check_features, check_range, plain_integer
from megamoe._runtime.devices import DeviceLike, resolve_device
from megamoe._runtime.extras import needing_extra
from megamoe._runtime.tags import tag_for
from megamoe.buffer import SymmBuffer
from megamoe.checkpoint import activations, agreement
from megamoe.checkpoint.config import TOPK, Config
from megamoe.checkpoint.folder import CheckpointError, Folder
from megamoe.checkpoint.layouts import Sizes, StoredLayer, family_with
from megamoe.checkpoint.names import ExpertNames, find_experts, is_under_mtp, layer_number
from megamoe.checkpoint.quantization import Quantization
from megamoe.checkpoint.reading import Experts, Quantize, encodings_for, read_packed, warn_of
from megamoe.checkpoint.shards import Shards
from megamoe.checkpoint.shared_gate import MegaMoEWithSharedGate
from megamoe.formats.table import tokens_for, widest_tokens
from megamoe.module import MegaMoE
from megamoe.placement import Placement, check_placement

with needing_extra("checkpoint"):
    from tqdm.auto import tqdm

_RUN_IT_APART = "leave shared_experts off, and run it outside the layer"


class Checkpoint:
    """A folder, an index, a safetensors file, or an id on the Hugging Face Hub. Opening it reads no weights."""

    def __init__(self, path: str | os.PathLike[str], *, revision: str | None = None) -> None:
        folder = Folder(path, revision)
        self._shards = Shards(folder)
        self._layers, self._shared = find_experts(self._shards.files)
        if not self._layers:
            example = next(iter(self._shards.files), None)
            raise CheckpointError(
                f"{self._shards.source} has no routed experts in a layout that megamoe knows: its tensors have names "
                f"such as {example}; name a checkpoint with tensors such as layers.0.ffn.experts.0.w1.weight"
            )
        self._config = Config(folder)
        self._quantization = Quantization(self._config)
        self.config: dict[str, Any] = self._config.values
        agreement.check_layers(self._config, self._shards, self._layers)
        self.layers = sorted(self._layers, key=self._predicts)
        self.prediction_layers = list(filter(self._predicts, self.layers))

    def sizes(self, layer: str | None = None) -> Sizes:
        """The experts, H and I of a layer, or of the first, from the file that has its first expert."""
        return self._open(self._routed(layer)).sizes

    def topk(self, layer: str | None = None) -> int:
        """How many experts a token takes in a layer, or in the first."""
        if (topk := self._config.number(TOPK, self._number(self._routed(layer).layer))) is None:
            raise CheckpointError(f"{self._config.file} has no {TOPK[0]}; add it, or give the buffer your own num_topk")
        return topk

    def encoding(self, layer: str | None = None, *, quantize: Quantize = False) -> str:
        """That of the routed experts of a layer, or of the first, once they are loaded."""
        with closing(self._shards):
            return encodings_for(self._open(self._routed(layer)), quantize)[0].name

    def buffer_options(
        self, layers: Sequence[str] | None = None, *, quantize: Quantize = False, shared_experts: bool = False
    ) -> dict[str, Any]:
        """Keywords that the buffer needs for `load` with these arguments."""
        names = self._named(layers)
        stored = [self._open(each) for each in (*names, *map(self._shared_of, names if shared_experts else ()))]
        with closing(self._shards):
            encodings = [encoding.name for layer in stored for encoding in encodings_for(layer, quantize)]
        widths = [layer.sizes.intermediate_hidden for layer in stored]
        return {"token_dtype": widest_tokens(*encodings).dtype, "num_shared_experts": -(-max(widths) // widths[0])}

    def load(
        self,
        buffer: SymmBuffer,
        layers: Sequence[str] | None = None,
        *,
        placement: Placement | None = None,
        quantize: Quantize = False,
        shared_experts: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> dict[str, MegaMoE]:
        """This rank's experts of each layer, or of those named. It involves no other rank.

        They keep their encoding, unless they are floating and `quantize` names one. With `shared_experts=True` each
        layer also runs its shared expert. The progress bar shows on rank 0, unless `progress` says otherwise.
        `options` go to MegaMoE; the activation's default to `activation_options`.
        """
        check_buffer(buffer)
        slots = range(buffer.num_experts) if placement is None else check_placement(placement, buffer.num_experts)
        own = slots[buffer.rank * buffer.num_local_experts :][: buffer.num_local_experts]
        self._config.check_family()

        # A damaged last file is found in seconds, not after reading all the others.
        wanted = Sizes(max(slots) + 1, buffer.hidden, buffer.intermediate_hidden)
        routed = {names.layer: self._checked(names, own, quantize, wanted) for names in self._named(layers)}
        chosen = {name: self.activation_options(name, **options) for name in routed}
        shared = {name: self._checked_shared(name, quantize, buffer, options) for name in routed if shared_experts}
        with closing(self._shards):
            for layer in (*routed.values(), *shared.values()):
                _check_tokens(layer, quantize, buffer)
            warn_of(quantize, [*routed.values(), *shared.values()])

        loaded: dict[str, MegaMoE] = {}
        hidden = buffer.rank != 0 if progress is None else not progress
        with (
            closing(self._shards),
            tqdm(total=len(routed) * len(own), desc="Loading experts", unit="expert", disable=hidden) as bar,
        ):
            for name, layer in routed.items():
                bar.set_postfix_str(name)
                weights = read_packed(layer, own, quantize, buffer.device, bar.update)
                keywords: dict[str, Any] = (
                    {"tag": tag_for(name), "placement": placement} | weights._asdict() | chosen[name]
                )
                if shared_experts:
                    keywords["shared_l1_weights"], keywords["shared_l2_weights"], *_ = read_packed(
                        shared[name], [0], quantize, buffer.device
                    )
                gate = self.read_shared_gate(name, buffer.device) if shared_experts else None
                loaded[name] = (
                    MegaMoE(buffer, **keywords) if gate is None else MegaMoEWithSharedGate(buffer, gate, **keywords)
                )
        return loaded

    def read_experts(
        self, layer: str, experts: Sequence[int], device: DeviceLike = None, *, quantize: Quantize = False
    ) -> Experts:
        """These experts, packed in this order, for an engine that keeps the weights itself."""
        names, resolved = self._routed(layer), resolve_device(device)
        experts = [plain_integer(expert) for expert in experts]
        if not experts:
            raise ValueError("experts is empty; name at least one")
        stored = self._checked(names, experts, quantize)
        with closing(self._shards):
            warn_of(quantize, [stored])
            return read_packed(stored, experts, quantize, resolved)

    def read_shared_expert(
        self, layer: str, device: DeviceLike = None, *, quantize: Quantize = False
    ) -> tuple[Packed, Packed]:
        """A layer's `shared_l1_weights` and `shared_l2_weights`. Some models also need `read_shared_gate`."""
        resolved, stored = resolve_device(device), self._checked(self._shared_of(self._routed(layer)), [0], quantize)
        with closing(self._shards):
            warn_of(quantize, [stored])
            return read_packed(stored, [0], quantize, resolved)[:2]

    def read_shared_gate(self, layer: str, device: DeviceLike = None) -> torch.Tensor | None:
        """The vector w for which `shared_gate` is sigmoid(x @ w), or None if the shared expert has no gate."""
        module = f"{self._routed(layer).layer}.shared_expert_gate"
        if not (found := [name for name in self._shards.files if name.startswith(f"{module}.")]):
            return None
        with closing(self._shards):
            weight = self._shards.read(found[0]).to(resolve_device(device), copy=True)
        hidden = self._open(self._shared_of(self._routed(layer))).sizes.hidden
        if found != [f"{module}.weight"] or weight.dtype not in FLOATS or weight.shape != (1, hidden):
            raise CheckpointError(
                f"{self._shards.where(found[-1])} is not a gate of one floating weight [1, {hidden}]; {_RUN_IT_APART}"
            )
        return weight[0]

    @property
    def tensor_names(self) -> list[str]:
        return list(self._shards.files)

    def read_tensor(self, name: str) -> torch.Tensor:
        """Any one, such as a router's weight, as it is stored."""
        if name not in self._shards.files:
            raise ValueError(f"name is {name!r}; use one of Checkpoint.tensor_names")
        with closing(self._shards):
            return self._shards.read(name).clone()

    def read_matrix(self, layer: str, expert: int, projection: str) -> torch.Tensor:
        """The values [N, K] of one routed expert's projection, in float64 on the CPU."""
        stored = self._checked(self._routed(layer), [expert := plain_integer(expert)], quantize=True)
        if projection not in stored.projections:
            raise ValueError(f"projection is {projection!r}; use one of {list(stored.projections)}")
        with closing(self._shards):
            pieces = sorted(stored.read(expert, projection, torch.device("cpu")), key=lambda piece: piece[0])
            encoding = stored.schemes[projection].encoding.name
            return torch.cat([reference.dequantize_weights(*parts, encoding=encoding) for _, parts in pieces])

    def activation_options(self, layer: str, **given: Any) -> dict[str, Any]:
        """A layer's activation as keywords of `moe`, from config.json. Giving `activation` overrides its name there."""
        options = self._activation(self._routed(layer), given).keywords() | given
        if Activation.of_keywords(options).is_gated != (has_gate := self._layers[layer].has_gate):
            source = "your argument" if "activation" in given else self._config.file
            raise CheckpointError(
                f"the activation of {layer} is {options['activation']!r} by {source}, but its experts have "
                f"{'a' if has_gate else 'no'} gate projection; correct that"
            )
        return options

    def _activation(self, names: ExpertNames, given: dict[str, Any]) -> Activation:
        number, family = self._number(names.layer), family_with(names, self._config.family)
        if "activation" in given:
            return activations.with_kind(self._config, number, family, given["activation"], names.is_shared)
        return activations.activation_of(self._config, number, family, names.is_shared)

    def _routed(self, layer: str | None) -> ExpertNames:
        if layer is not None and layer not in self._layers:
            raise ValueError(f"layer is {layer!r}; use one of Checkpoint.layers, {self.layers[0]} to {self.layers[-1]}")
        return self._layers[self.layers[0] if layer is None else layer]

    def _named(self, layers: Sequence[str] | None) -> list[ExpertNames]:
        if isinstance(layers, str):
            raise TypeError(f"layers is {layers!r}; pass a list of names, or None for all")
        return [self._routed(name) for name in (self.layers if layers is None else layers)]

    def _shared_of(self, routed: ExpertNames) -> ExpertNames:
        if routed.layer not in self._shared:
            raise CheckpointError(
                f"{self._shards.source} has no tensor named {routed.layer}.shared_experts.* or .shared_expert.*; "
                "load the routed experts alone"
            )
        return self._shared[routed.layer]

    def _number(self, layer: str) -> int | None:
        return layer_number(layer, self._config.num_layers)

    def _predicts(self, layer: str) -> bool:
        return is_under_mtp(layer) or self._config.predicts(self._number(layer))

    def _open(self, names: ExpertNames, expert: int = 0) -> StoredLayer:
        with closing(self._shards):
            layer = StoredLayer(
                names, self._shards, self._quantization, self._config.family, self._predicts(names.layer), expert
            )
            agreement.check_sizes(self._config, layer, self._number(names.layer))
        return layer

    def _checked(
        self, names: ExpertNames, experts: Sequence[int], quantize: Quantize, wanted: Sizes | None = None
    ) -> StoredLayer:
        layer = self._open(names, experts[0])
        with closing(self._shards):
            layer.check([expert for expert in experts if expert in range(layer.sizes.num_experts)])
            encodings_for(layer, quantize)
        if wanted not in (None, layer.sizes):
            raise CheckpointError(
                f"{layer.where()} belongs to a layer of {layer.sizes}, but the buffer and placement have {wanted}; "
                "check that every file is there, create the buffer from Checkpoint.sizes(), "
                "and place any redundant slots"
            )
        for expert in experts:
            check_range(f"an expert of {names.layer}", expert, 0, layer.sizes.num_experts - 1)
        check_features(f"H of {layer.where()}", layer.sizes.hidden)
        check_features(f"I of {layer.where()}", layer.sizes.intermediate_hidden)
        return layer

    def _checked_shared(
        self, layer: str, quantize: Quantize, buffer: SymmBuffer, options: dict[str, Any]
    ) -> StoredLayer:
        names = self._shared_of(self._layers[layer])
        if entry := self._config.weighs_shared_expert():
            raise self._config.error(entry, f"but megamoe only adds a shared expert's output; {_RUN_IT_APART}")
        shared = self._checked(names, [0], quantize)
        _, hidden, intermediate = shared.sizes
        if hidden != buffer.hidden:
            raise CheckpointError(
                f"{names.owner} has H = {hidden} and the routed experts {buffer.hidden}, so they take "
                f"different tokens; {_RUN_IT_APART}"
            )
        if intermediate > buffer.config.widest_intermediate:
            raise CheckpointError(
                f"{names.owner} has I = {intermediate}; create the buffer with "
                f"num_shared_experts={-(-intermediate // buffer.intermediate_hidden)}"
            )
        own, routed = (self._activation(each, options).keywords() | options for each in (names, self._layers[layer]))
        if own != routed:
            raise CheckpointError(
                f"{self._config.file} gives {names.owner} the clamp {own['activation_clamp']} and the routed experts "
                f"{routed['activation_clamp']}, but a layer has one activation; {_RUN_IT_APART}"
            )
        return shared


def _check_tokens(layer: StoredLayer, quantize: Quantize, buffer: SymmBuffer) -> None:
    up, down = encodings_for(layer, quantize)
    if (tokens := tokens_for(up.first_packing)) is not tokens_for(down.first_packing):
        raise CheckpointError(
            f"{layer.where()} is {down.title} and the first projection {up.title}, which take different tokens; "
            "use a checkpoint that quantizes both, or round the floating one with quantize"
        )
    try:
        check_room_for(tokens, f"{layer.where()} is {down.title}, which takes", buffer)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{error}. Checkpoint.buffer_options() gives that") from None
