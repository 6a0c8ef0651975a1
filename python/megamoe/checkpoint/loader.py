"""From a checkpoint's tensors to packed layers."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch

from megamoe._call.activation import ACTIVATIONS, Activation
from megamoe._call.checks import check_buffer
from megamoe._runtime.checks import Packed, Pair, check_features, check_range, plain_integer
from megamoe._runtime.devices import DeviceLike, resolve_device
from megamoe._runtime.extras import needing_extra
from megamoe._runtime.tags import tag_for
from megamoe.buffer import SymmBuffer
from megamoe.checkpoint.layouts import Projection, Sizes, StoredLayer, find_layers, find_shared_experts
from megamoe.checkpoint.shards import CheckpointError, Shards, read_json
from megamoe.formats.packed import layer_shapes
from megamoe.formats.table import stored_encoding
from megamoe.module import MegaMoE
from megamoe.placement import Placement, check_placement
from megamoe.weights import replace_expert

with needing_extra("checkpoint"):
    from tqdm.auto import tqdm


# gpt-oss fixes these in its code, and its config says "silu".
_GPT_OSS_ACTIVATION = Activation("swiglu", clamp=7.0, alpha=1.702, beta=1.0)


class Experts(NamedTuple):
    """Its fields are keywords of `moe` and of MegaMoE."""

    l1_weights: Packed
    l2_weights: Packed
    l1_bias: torch.Tensor | None = None
    l2_bias: torch.Tensor | None = None


class Checkpoint:
    """A folder, an index of shards, or one safetensors file. Opening it reads no weights."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shards = Shards(path)
        self._layers = find_layers(self._shards)
        if not self._layers:
            example = next(iter(self._shards.files), None)
            raise CheckpointError(
                f"{self._shards.source} has no routed experts in a layout that megamoe knows: its tensors have names "
                f"such as {example}; name a checkpoint with tensors such as layers.0.ffn.experts.0.w1.weight"
            )
        self._shared = find_shared_experts(self._shards)
        self.layers = list(self._layers)
        self._config_file = self._shards.folder / "config.json"
        config = read_json(self._config_file) if self._config_file.is_file() else {}
        self.config: dict[str, Any] = config | (config.get("text_config") or {})

    def sizes(self, layer: str | None = None) -> Sizes:
        """The experts, H and I of a layer, or of the first, from the file that has its first expert."""
        with closing(self._shards):
            return self._stored(self.layers[0] if layer is None else layer).sizes(0)

    def load(
        self,
        buffer: SymmBuffer,
        layers: Sequence[str] | None = None,
        *,
        placement: Placement | None = None,
        quantize: bool = False,
        shared_experts: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> dict[str, MegaMoE]:
        """This rank's experts of each layer, or of those named. It involves no other rank.

        Floating experts are rounded only with `quantize=True`. With `shared_experts=True` each layer also runs its
        shared expert. The progress bar shows on rank 0, unless `progress` says otherwise. `options` go to MegaMoE;
        the activation's default to `activation_options`.
        """
        check_buffer(buffer)
        if isinstance(layers, str):
            raise TypeError(f"layers is {layers!r}; pass a list of names, or None for all")
        slots = range(buffer.num_experts) if placement is None else check_placement(placement, buffer.num_experts)
        own = slots[buffer.rank * buffer.num_local_experts :][: buffer.num_local_experts]
        stored = [self._stored(name) for name in (self.layers if layers is None else layers)]

        wanted = Sizes(max(slots) + 1, buffer.hidden, buffer.intermediate_hidden)
        for layer in stored:  # A damaged last file is found in seconds, not after reading all the others.
            self._check(layer, own, quantize, wanted)
            if shared_experts:
                self._check_shared(layer.name, quantize, buffer)
        chosen = {layer.name: self.activation_options(layer.name, **options) for layer in stored}
        loaded = {}
        hidden = buffer.rank != 0 if progress is None else not progress
        with tqdm(total=len(stored) * len(own), desc="Loading experts", unit="expert", disable=hidden) as bar:
            for layer in stored:
                bar.set_postfix_str(layer.name)
                weights = self._read(layer, own, wanted, buffer.device, bar.update)
                keywords: dict[str, Any] = {"tag": tag_for(layer.name)} | weights._asdict() | chosen[layer.name]
                if shared_experts:
                    shared = self.read_shared_expert(layer.name, buffer.device, quantize=quantize)
                    keywords["shared_l1_weights"], keywords["shared_l2_weights"] = shared
                loaded[layer.name] = MegaMoE(buffer, placement=placement, **keywords)
        return loaded

    def read_experts(
        self, layer: str, experts: Sequence[int], device: DeviceLike = None, *, quantize: bool = False
    ) -> Experts:
        """These experts, packed in this order, for an engine that keeps the weights itself."""
        stored, resolved = self._stored(layer), resolve_device(device)
        experts = [plain_integer(expert) for expert in experts]
        if not experts:
            raise ValueError("experts is empty; name at least one")
        return self._read(stored, experts, self._check(stored, experts, quantize), resolved, lambda: None)

    def read_shared_expert(
        self, layer: str, device: DeviceLike = None, *, quantize: bool = False
    ) -> tuple[Packed, Packed]:
        """A layer's `shared_l1_weights` and `shared_l2_weights`. `quantize` rounds a floating one to block FP8."""
        resolved, sizes = resolve_device(device), self._check_shared(layer, quantize)
        return self._read(self._shared[layer], [0], sizes, resolved, lambda: None)[:2]

    def _check_shared(self, layer: str, quantize: bool, buffer: SymmBuffer | None = None) -> Sizes:
        if self._stored(layer).name not in self._shared:
            raise CheckpointError(
                f"{self._shards.source} has no tensor named {layer}.shared_experts.*; load the routed experts alone"
            )
        sizes = self._check(self._shared[layer], [0], quantize)
        if buffer is not None and sizes.hidden != buffer.hidden:
            raise CheckpointError(
                f"{layer}.shared_experts has H = {sizes.hidden} and the routed experts {buffer.hidden}, so they take "
                "different tokens; leave shared_experts off, and run it outside the layer"
            )
        if buffer is not None and sizes.intermediate_hidden > buffer.config.widest_intermediate:
            raise CheckpointError(
                f"{layer}.shared_experts has I = {sizes.intermediate_hidden}; create the buffer with "
                f"num_shared_experts={-(-sizes.intermediate_hidden // buffer.intermediate_hidden)}"
            )
        return sizes

    def _stored(self, layer: str) -> StoredLayer:
        if layer not in self._layers:
            raise ValueError(f"layer is {layer!r}; use one of Checkpoint.layers, {self.layers[0]} to {self.layers[-1]}")
        return self._layers[layer]

    def activation_options(self, layer: str, **given: Any) -> dict[str, Any]:
        """A layer's activation as keywords of `moe`, from config.json. Giving `activation` overrides its name there.

        The weights do not say which activation they were trained with, and a wrong one would run.
        """
        config, activation = self.config, Activation()
        name = config.get("hidden_act", config.get("hidden_activation", "silu"))
        unknown = [key for key in config if key.startswith("swiglu_") and key != "swiglu_limit" and config[key]]
        if self._stored(layer).layout().is_gpt_oss:
            activation = _GPT_OSS_ACTIVATION
        elif given.get("activation", name) == name == "situ":
            alpha, beta = config.get("activation_situ_beta"), config.get("activation_situ_linear_beta")
            activation = Activation("situ", alpha=alpha or 1.0, beta=beta or 0.0)
        elif "activation" not in given and (unknown or name not in ("silu", "swish", "swiglu")):
            found = f"{unknown[0]} = {config[unknown[0]]!r}" if unknown else f"the activation {name!r}"
            raise CheckpointError(
                f"{self._config_file} has {found}, which megamoe cannot read; "
                f"if the routed experts use one of {ACTIVATIONS}, pass it as activation, with its options"
            )
        options = activation._replace(clamp=config.get("swiglu_limit") or activation.clamp).keywords() | given
        Activation.of_keywords(options).check()
        return options

    def _check(self, layer: StoredLayer, experts: Sequence[int], quantize: bool, wanted: Sizes | None = None) -> Sizes:
        with closing(self._shards):
            layout = layer.layout()
            sizes, encoding = layer.sizes(experts[0]), layer.encoding(experts[0])
            example = self._shards.where(layer.examples[layout.projections[-1].values])
            layer.check([expert for expert in experts if expert in range(sizes.num_experts)], sizes, encoding)
            if wanted not in (None, sizes):
                raise CheckpointError(
                    f"{example} belongs to a layer of {sizes}, but the buffer and placement have {wanted}; check that "
                    "every file is there, create the buffer from Checkpoint.sizes(), and place any redundant slots"
                )
        for expert in experts:
            check_range(f"an expert of {layer.name}", expert, 0, sizes.num_experts - 1)
        check_features(f"H of {example}", sizes.hidden)
        check_features(f"I of {example}", sizes.intermediate_hidden)
        if encoding is None and not quantize:
            raise CheckpointError(
                f"{example} holds floating weights; pass quantize=True to round them to "
                f"{layer.rounded_to().title}, which costs accuracy"
            )
        return sizes

    def _read(
        self, layer: StoredLayer, experts: Sequence[int], sizes: Sizes, device: torch.device, tick: Callable[[], object]
    ) -> Experts:
        """A projection at a time goes straight into its packed place, so nothing larger is ever held."""
        projections = layer.layout().projections
        biases: dict[str, list[torch.Tensor]] = {each.name: [] for each in projections if each.bias}
        with closing(self._shards):
            encoding = layer.encoding(experts[0]) or layer.rounded_to()
            l1, l2 = (shape.zeros(device, encoding.name) for shape in layer_shapes(len(experts), *sizes[1:]))
            for slot, expert in enumerate(experts):
                for projection in projections:
                    weights = self._read_projection(layer, expert, projection, device)
                    replace_expert(l1, l2, slot, projection.name, weights, validate=False)
                    if projection.bias:
                        biases[projection.name].append(layer.read(expert, projection, projection.bias, device))
                tick()
        return Experts(l1, l2, *map(torch.stack, biases.values()))

    def _read_projection(
        self, layer: StoredLayer, expert: int, projection: Projection, device: torch.device
    ) -> torch.Tensor | Pair:
        layout = layer.layout()
        name = layer.tensor(layout, expert, projection.values)
        values = layer.read(expert, projection, projection.values, device)
        if projection.scales is None:
            if not values.isfinite().all():
                raise CheckpointError(f"{self._shards.where(name)} holds NaN or infinity; download it again")
            return values
        name = layer.tensor(layout, expert, projection.scales)
        scales = layer.read(expert, projection, projection.scales, device)
        try:
            where = self._shards.where(name)
            stored_encoding(where, (values, scales)).validate(where, (values[None], scales[None]))
        except ValueError as error:
            raise CheckpointError(str(error)) from None
        return values, scales
