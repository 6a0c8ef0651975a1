"""From stored weights to packed ones."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from megamoe._runtime.checks import (
    FLOATS,
    Packed,
    Pair,
    Stored,
    Weights,
    check_choice,
    check_range,
    check_tensor,
    is_dense,
    parts_of,
)
from megamoe._runtime.devices import require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe.formats.encoding import Encoding
from megamoe.formats.packed import WeightShape, check_packed, layer_shapes, select_experts
from megamoe.formats.packer import pack_rows
from megamoe.formats.packing import Packing
from megamoe.formats.table import ENCODING_OF_LAYOUT, ENCODINGS, say_how_it_was_read, stored_encoding

PROJECTIONS = ("gate", "up", "gate_up", "down")


@awaiting_collectives
def validate_weights(weights: Weights, encoding: str | None = None, name: str = "weights") -> int:
    """Raises on shapes or values that the encoding cannot hold. Warns of groups that packing rounds, and counts them.

    It reads the values, so it waits for the device.
    """
    with _reading(name, weights, encoding) as (known, stored):
        return known.validate(name, stored)


@awaiting_collectives
def validate_mxfp4(weights: Pair, name: str = "weights") -> int:
    """`validate_weights` for MXFP4."""
    return ENCODINGS["mxfp4"].validate(name, weights)


@awaiting_collectives
def validate_block_fp8(weights: Pair, name: str = "weights") -> None:
    """`validate_weights` for block FP8. Quantizers give a block of zeros the scale 0, so that is allowed."""
    ENCODINGS["block_fp8"].validate(name, weights)


@contextmanager
def _reading(name: str, weights: Weights, encoding: str | None) -> Iterator[tuple[Encoding, Stored]]:
    known = stored_encoding(name, weights, encoding)
    try:
        yield known, known.with_expert_dimension(name, weights)
    except ValueError as error:
        if encoding is None and "scale" in str(error):
            raise say_how_it_was_read(error, known) from None
        raise


@awaiting_collectives
@torch.no_grad()
def pack_weights(weights: Weights, *, gated: bool = False, encoding: str | None = None) -> Packed:
    """Packs one projection without validating it, so it can be captured in a CUDA graph.

    `gated` is for a first projection whose rows are the gates and then the ups.
    """
    with _reading("weights", weights, encoding) as (known, stored):
        shape = WeightShape(*known.check_stored("weights", stored, gated), gated)
    require_supported("the device of weights", stored[0].device)
    packing = known.packing_of(stored)
    if packing.facts.is_in_place:
        return _for_reading_in_place(parts_of(weights)[0])
    packed = shape.zeros(stored[0].device, packing)
    pack_rows(stored, packed, shape, packing, first_row=0)
    return packed


def _for_reading_in_place(weights: torch.Tensor) -> torch.Tensor:
    if is_dense(weights):
        return weights if weights.dim() == 3 else weights[None]
    warnings.warn(
        f"weights has strides {list(weights.stride())} or is not aligned, so it was copied, and later writes to it "
        "will not show; pass a contiguous tensor to have it read in place",
        stacklevel=2,
    )
    return _for_reading_in_place(weights.clone(memory_format=torch.contiguous_format))


def replace_expert(
    l1_weights: Packed,
    l2_weights: Packed,
    local_expert: int,
    projection: str,
    weights: Weights,
    *,
    validate: bool = True,
) -> None:
    """Overwrites one projection of one packed expert in place, on the current stream. Captured graphs see it.

    `projection` is "gate" or "up" [I, H], "gate_up" [2 * I, H] or "down" [H, I]. `weights` is in the packed encoding,
    or floating weights to round to it, on any device. With `validate=False`, the former on the GPU can be captured.
    """
    prepare_replacement(l1_weights, l2_weights, projection, weights, validate)(local_expert)


@awaiting_collectives
@torch.no_grad()
def prepare_replacement(
    l1_weights: Packed, l2_weights: Packed, projection: str, weights: Weights, validate: bool = True
) -> Callable[[int], None]:
    """Checks and rounds the new weights, and returns what writes them over a local expert."""
    check_choice("projection", projection, PROJECTIONS)
    up, down = check_packed("l1_weights", l1_weights, None), check_packed("l2_weights", l2_weights, None)
    if up.packing.facts.is_in_place:
        up = check_packed("l1_weights", l1_weights, None, gated=up.shape.rows == 2 * down.shape.k)
    gated = up.shape.gated
    shapes = layer_shapes(up.shape.experts, down.shape.rows, up.shape.rows // (1 + gated), gated)
    if not (up.holds(shapes[0]) and down.holds(shapes[1])):
        raise ValueError(
            f"l1_weights holds {up.shape} and l2_weights {down.shape}; pass l1 before l2, both of one layer"
        )
    if not gated and projection.startswith("gate"):
        raise ValueError(f"projection is {projection!r}, but l1_weights has no gate; use 'up' or 'down'")
    shape, packed, packing = (
        (shapes[1], l2_weights, down[1]) if projection == "down" else (shapes[0], l1_weights, up[1])
    )
    device = parts_of(packed)[0].device
    require_supported("the device of the packed weights", device)
    rows = shape.rows // 2 if gated and projection in ("gate", "up") else shape.rows
    source = _as_one_expert(weights, projection, (rows, shape.k), packing, device)
    if validate:
        ENCODING_OF_LAYOUT[packing.layout].validate("weights", source)

    def write(local_expert: int) -> None:
        index = check_range("local_expert", local_expert, 0, shape.experts - 1)
        with torch.no_grad():
            own = packed if shape.experts == 1 else select_experts(packed, slice(index, index + 1))
        pack_rows(source, own, shape, packing, first_row=shape.rows - rows if projection == "up" else 0)

    return write


def _as_one_expert(
    weights: Weights, projection: str, sizes: tuple[int, int], packing: Packing, device: torch.device
) -> Stored:
    encoding = ENCODING_OF_LAYOUT[packing.layout]
    if isinstance(weights, torch.Tensor):
        return encoding.quantize_for(check_tensor("weights", weights, FLOATS, sizes).to(device)[None], packing)
    parts = encoding.parts("weights", weights)
    remedy = f"pass {packing} or floating weights, or transform the layer again"
    if parts[0].dtype not in encoding.code_dtypes:
        raise TypeError(
            f"weights has codes of dtype {parts[0].dtype}, but the packed {projection!r} is {packing}; {remedy}"
        )
    encoding.check_matrices("weights", parts, sizes)
    if not encoding.can_pack_as(parts, packing):
        raise ValueError(
            f"weights is {encoding.packing_of(parts)}, but the packed {projection!r} is {packing}; {remedy}"
        )
    return tuple(part.to(device)[None] for part in parts)


@awaiting_collectives
def transform_weights_for_mega_moe(
    l1_weights: Weights, l2_weights: Weights, *, validate: bool = True, encoding: str | None = None, gated: bool = True
) -> tuple[Packed, Packed]:
    """Packs a layer's experts: l1 is [experts, 2 * I, H], gate rows first, and l2 [experts, H, I].

    Only MXFP4 and block FP8 need no `encoding`. With `gated=False`, l1 is [experts, I, H]. A shared expert may leave
    out the first dimension. With `validate=False` nothing waits for the device, and the call can be captured.
    """
    named, sizes = {"l1_weights": l1_weights, "l2_weights": l2_weights}, []
    for name, weights in named.items():
        with _reading(name, weights, encoding) as (known, stored):
            sizes.append(known.check_stored(name, stored))
    up, down = sizes
    if up != (down[0], (2 if gated else 1) * down[2], down[1]):
        wanted = "[experts, 2 * I, H]" if gated else "[experts, I, H]"
        other = f", or gated={not gated}" if up == (down[0], (1 if gated else 2) * down[2], down[1]) else ""
        raise ValueError(
            f"l1_weights is {list(up)} and l2_weights is {list(down)}; pass {wanted} and then [experts, H, I]{other}"
        )
    for name, weights in named.items():
        require_supported(f"the device of {name}", parts_of(weights)[0].device)
        if validate:
            validate_weights(weights, encoding, name)
    return pack_weights(l1_weights, gated=bool(gated), encoding=encoding), pack_weights(l2_weights, encoding=encoding)
