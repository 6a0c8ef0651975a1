"""From one layer's stored experts to packed ones."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from megamoe._runtime.checks import Packed, Stored
from megamoe.checkpoint.folder import CheckpointError
from megamoe.checkpoint.layouts import StoredLayer
from megamoe.checkpoint.quantization import FLOATING
from megamoe.formats.encoding import Encoding
from megamoe.formats.packed import layer_shapes
from megamoe.formats.table import ENCODINGS, encoding_named
from megamoe.weights import replace_expert

Quantize = bool | str | None


class Experts(NamedTuple):
    """Its fields are keywords of `moe` and of MegaMoE."""

    l1_weights: Packed
    l2_weights: Packed
    l1_bias: torch.Tensor | None = None
    l2_bias: torch.Tensor | None = None


def encodings_for(layer: StoredLayer, quantize: Quantize) -> tuple[Encoding, Encoding]:
    """What each of the two GEMMs will read."""

    def encoding_for(projection: str) -> Encoding:
        stored = layer.schemes[projection].encoding
        named = encoding_named(quantize, "quantize") if isinstance(quantize, str) else None
        if layer.schemes[projection] != FLOATING:
            return named if isinstance(named, type(stored)) else stored  # A subclass takes the same tensors.
        if named or quantize:
            return named or ENCODINGS["block_fp8" if layer.names.is_shared else "mxfp4"]
        if layer.dtype(projection) not in stored.code_dtypes:
            raise CheckpointError(
                f"{layer.where(projection)} is {layer.dtype(projection)}, which megamoe cannot run as it is; "
                f"pass quantize={stored.name!r} to round it to {stored.title}"
            )
        return stored

    firsts = [encoding_for(projection) for projection in layer.projections[:-1]]
    return firsts[0], encoding_for("down")


def warn_of(quantize: Quantize, layers: Sequence[StoredLayer]) -> None:
    """Once for a whole load: that `quantize` costs accuracy unasked, or does nothing."""
    floating = [layer for layer in layers if FLOATING in layer.schemes.values()]
    if quantize and not isinstance(quantize, str) and floating:
        warnings.warn(
            f"quantize=True rounds {floating[0].names.owner} to {encodings_for(floating[0], quantize)[1].title}, which "
            "costs accuracy. To run BF16 experts exactly, leave it out, and create the buffer with "
            "token_dtype=torch.bfloat16. To round them without this warning, name an encoding",
            stacklevel=3,
        )
    if isinstance(quantize, str) and layers:
        kept = [encodings_for(layer, quantize)[1].name for layer in layers]
        if quantize not in kept:
            warnings.warn(
                f"quantize={quantize!r} does nothing: it rounds floating experts, and these stay {kept[0]}, as stored",
                stacklevel=3,
            )


def read_packed(
    layer: StoredLayer,
    experts: Sequence[int],
    quantize: Quantize,
    device: torch.device,
    tick: Callable[[], object] = lambda: None,
) -> Experts:
    """A projection at a time goes straight into its packed place, so nothing larger is ever held."""
    shapes = layer_shapes(len(experts), *layer.sizes[1:], layer.names.has_gate)
    encodings, packed, biases = encodings_for(layer, quantize), [], []
    for encoding, shape, projection in zip(encodings, shapes, layer.projections[-2:], strict=True):
        with torch.inference_mode(False):
            packed.append(shape.zeros(device, layer.packing(projection, encoding)))
            dtype = layer.bias_dtype(projection == "down")
            biases.append(None if dtype is None else torch.zeros(shape[:2], dtype=dtype, device=device))

    def read(slot: int, expert: int, projection: str) -> None:
        stored, bias = layer.read(expert, projection, device)
        encoding, all_biases = encodings[projection == "down"], biases[projection == "down"]
        if layer.schemes[projection] != FLOATING:
            _validate(encoding, layer.where_scales(expert, projection), stored)
        is_to_round = layer.schemes[projection] == FLOATING and stored[0].dtype not in encoding.code_dtypes
        replace_expert(packed[0], packed[1], slot, projection, stored[0] if is_to_round else stored, validate=False)
        if bias is not None and all_biases is not None:
            all_biases[slot].view(-1, len(bias))[-1 if projection == "up" else 0] = bias

    for slot, expert in enumerate(experts):
        for projection in layer.projections:
            read(slot, expert, projection)
        tick()
    if layer.names.is_shared and any(each is not None and each.any() for each in biases):  # GPTQ writes zeros.
        raise CheckpointError(f"{layer.where()} has a bias, which a shared expert cannot; run it outside the layer")
    return Experts(packed[0], packed[1], biases[0], biases[1])


def _validate(encoding: Encoding, where: str, stored: Stored) -> None:
    try:
        encoding.validate(where, tuple(part[None] for part in stored))
    except ValueError as error:
        raise CheckpointError(str(error)) from None
