"""From stored weights to packed ones."""

from collections.abc import Callable

import torch

from megamoe._runtime.checks import FLOATS, Pair, check_choice, check_pair, check_range, check_tensor
from megamoe._runtime.devices import backend_for, require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands
from megamoe.formats.encoding import Encoding, expert_chunks, with_expert_dimension
from megamoe.formats.packed import WeightShape, check_packed, encoding_of, layer_shapes, native_weights
from megamoe.formats.table import ENCODINGS, stored_encoding

PROJECTIONS = ("gate", "up", "gate_up", "down")


@awaiting_collectives
def validate_mxfp4(weights: Pair, name: str = "weights") -> int:
    """Raises on a scale that MXFP4 cannot hold. Warns of groups that packing re-rounds, and counts them.

    It reads the values, so it waits for the device.
    """
    return ENCODINGS["mxfp4"].validate(name, weights)


@awaiting_collectives
def validate_block_fp8(weights: Pair, name: str = "weights") -> None:
    """Raises on NaN, and on a scale that is negative or infinite. Quantizers give a block of zeros the scale 0.

    It reads the values, so it waits for the device.
    """
    ENCODINGS["block_fp8"].validate(name, weights)


@awaiting_collectives
@torch.no_grad()
def pack_weights(weights: Pair, *, gated: bool = False) -> Pair:
    """Packs one projection without validating it, so it can be captured in a CUDA graph.

    `gated` is for a first projection, whose rows are the gates and then the ups.
    """
    weights = with_expert_dimension("weights", weights)
    encoding = stored_encoding("weights", weights)
    shape = WeightShape(*encoding.check_stored("weights", weights, gated), gated)
    require_supported("the device of weights", weights[0].device)
    packed = shape.zeros(weights[0].device, encoding.name)
    _pack_rows(encoding, weights, packed, shape, first_row=0)
    return packed


def _pack_rows(encoding: Encoding, weights: Pair, packed: Pair, shape: WeightShape, first_row: int) -> None:
    for chunk, part in expert_chunks(weights):
        operands, codes = Operands(), part[0].view(torch.uint8)
        scales = encoding.plain_scales(part)
        backend_for(codes.device).pack(
            codes=operands.address(codes),
            scales=operands.words(scales),
            num_experts=len(codes),
            first_row=first_row,
            num_rows=codes.shape[1],
            packed=native_weights((packed[0][chunk], packed[1][chunk]), shape),
        )


def replace_expert(
    l1_weights: Pair,
    l2_weights: Pair,
    local_expert: int,
    projection: str,
    weights: torch.Tensor | Pair,
    *,
    validate: bool = True,
) -> None:
    """Overwrites one projection of one packed expert in place, on the current stream. Captured graphs see it.

    `projection` is "gate" or "up" [I, H], "gate_up" [2 * I, H] or "down" [H, I]. `weights` is a pair in the packed
    encoding, or floating weights to round to one, on any device. With `validate=False`, a pair on the GPU can be
    captured.
    """
    prepare_replacement(l1_weights, l2_weights, projection, weights, validate)(local_expert)


@awaiting_collectives
@torch.no_grad()
def prepare_replacement(
    l1_weights: Pair, l2_weights: Pair, projection: str, weights: torch.Tensor | Pair, validate: bool = True
) -> Callable[[int], None]:
    """Checks and rounds the new weights, and returns what writes them over a local expert."""
    check_choice("projection", projection, PROJECTIONS)
    up, down = check_packed("l1_weights", l1_weights, None), check_packed("l2_weights", l2_weights, None)
    shapes = layer_shapes(up.experts, down.rows, up.rows // 2)
    if (up, down) != (shapes[0].padded(), shapes[1].padded()):
        raise ValueError(f"l1_weights holds {up} and l2_weights {down}; pass l1 before l2, both of one layer")
    shape, packed = (shapes[1], l2_weights) if projection == "down" else (shapes[0], l1_weights)
    device = packed[0].device
    require_supported("the device of the packed weights", device)
    rows = shape.rows // 2 if projection in ("gate", "up") else shape.rows

    encoding = ENCODINGS[encoding_of(packed)]
    if isinstance(weights, torch.Tensor):
        source = encoding.quantize(check_tensor("weights", weights, FLOATS, (rows, shape.k)).to(device)[None])
    else:
        pair = check_pair("weights", weights, "pass a floating tensor, or (codes, scales)")
        if pair[0].dtype not in encoding.code_dtypes:
            raise TypeError(
                f"weights has codes of dtype {pair[0].dtype}, but the packed {projection!r} is {encoding.name}; "
                f"pass {encoding.name} or floating weights, or transform the layer again"
            )
        encoding.check_matrices("weights", pair, (rows, shape.k))
        source = pair[0].to(device)[None], pair[1].to(device)[None]
    if validate:
        encoding.validate("weights", source)

    def write(local_expert: int) -> None:
        index = check_range("local_expert", local_expert, 0, shape.experts - 1)
        own = slice(index, index + 1)
        _pack_rows(
            encoding, source, (packed[0][own], packed[1][own]), shape, first_row=rows if projection == "up" else 0
        )

    return write


@awaiting_collectives
def transform_weights_for_mega_moe(l1_weights: Pair, l2_weights: Pair, *, validate: bool = True) -> tuple[Pair, Pair]:
    """Packs a layer's experts: l1 is [experts, 2 * I, H], gate rows first, and l2 [experts, H, I].

    A shared expert may leave out the first dimension. With `validate=False` nothing waits for the device, and the
    call can be captured in a CUDA graph.
    """
    l1_weights = with_expert_dimension("l1_weights", l1_weights)
    l2_weights = with_expert_dimension("l2_weights", l2_weights)
    named = ("l1_weights", l1_weights), ("l2_weights", l2_weights)
    up, down = (stored_encoding(name, weights).check_stored(name, weights) for name, weights in named)
    if up != (down[0], 2 * down[2], down[1]):
        raise ValueError(
            f"l1_weights is {list(up)} and l2_weights is {list(down)}; "
            "pass [experts, 2 * I, H] and then [experts, H, I]"
        )
    for name, weights in named:
        require_supported(f"the device of {name}", weights[0].device)
        if validate:
            stored_encoding(name, weights).validate(name, weights)
    return pack_weights(l1_weights, gated=True), pack_weights(l2_weights)
