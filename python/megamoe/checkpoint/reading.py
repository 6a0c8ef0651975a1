"""From one layer's stored experts to packed ones."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from megamoe._runtime.checks import Packed, Stored
from megamoe.checkpoint.folder import CheckpointError
from megamoe.checkpoint.layouts import StoredLayer
from megamoe.checkpoint.quantization import FLOATING
from megamoe.formats.encoding import Encoding
from megamoe.formats.packed import layer_shapes, select_experts
from megamoe.formats.packer import pack_rows, split_if_copied
from megamoe.formats.packing import Packing
from megamoe.formats.table import ENCODING_OF_LAYOUT, ENCODINGS, encoding_named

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
    packings = list(map(layer.packing, layer.projections[-2:], encodings_for(layer, quantize)))
    with torch.inference_mode(False):
        packed = [shape.zeros(device, packing) for shape, packing in zip(shapes, packings, strict=True)]
        biases = [
            None if dtype is None else torch.zeros(shape[:2], dtype=dtype, device=device)
            for shape, dtype in zip(shapes, map(layer.bias_dtype, (False, True)), strict=True)
        ]

    def read(slot: int, expert: int, projection: str) -> None:
        gemm = projection == "down"
        shape, packing, own = shapes[gemm], packings[gemm], select_experts(packed[gemm], slice(slot, slot + 1))
        start = shape.rows - layer.shape_of(projection)[0] if projection == "up" else 0
        for first_row, weights in _bands(layer, expert, projection, packing, device):
            pack_rows(weights, own, shape, packing, start + first_row)
        if (bias := layer.read_bias(expert, projection, device)) is not None and (whole := biases[gemm]) is not None:
            whole[slot, start : start + len(bias)] = bias

    for slot, expert in enumerate(experts):
        for projection in layer.projections:
            read(slot, expert, projection)
        tick()
    if layer.names.is_shared and any(each is not None and each.any() for each in biases):  # GPTQ writes zeros.
        raise CheckpointError(f"{layer.where()} has a bias, which a shared expert cannot; run it outside the layer")
    return Experts(packed[0], packed[1], biases[0], biases[1])


def _bands(
    layer: StoredLayer, expert: int, projection: str, packing: Packing, device: torch.device
) -> Iterator[tuple[int, Stored]]:
    """Rows that are ready to pack, each run with the number of its first."""
    encoding, is_floating = ENCODING_OF_LAYOUT[packing.layout], layer.schemes[projection] == FLOATING
    for first_row, stored in layer.read(expert, projection, device):
        weights = tuple(part[None] for part in stored)
        if not is_floating:
            counted = f", counting from row {first_row}," if first_row else ""
            _validate(encoding, layer.where_scales(expert, projection) + counted, weights)
        is_to_round = is_floating and weights[0].dtype not in encoding.code_dtypes
        for row, band in encoding.quantize_in_bands(weights[0], packing) if is_to_round else split_if_copied(weights):
            yield first_row + row, band


def _validate(encoding: Encoding, where: str, weights: Stored) -> None:
    try:
        encoding.validate(where, weights)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
