"""A layer's packed weights as the fused kernel takes them. Their checks are remembered, to keep calls short."""

from typing import Any, NamedTuple

from megamoe import _native
from megamoe._call.checks import LayerWeights, check_biases
from megamoe._runtime.checks import Pair
from megamoe._runtime.memory import Span
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import WeightShape, native_weights

NativePair = tuple[_native.PackedWeights, _native.PackedWeights]

_MOST_REMEMBERED = 1024  # layers a buffer


class KernelWeights(NamedTuple):
    """It holds only numbers, so it keeps no tensor alive."""

    routed: NativePair  # without their biases
    shapes: tuple[WeightShape, WeightShape]
    shared: NativePair | None
    spans: list[Span]


def kernel_weights(weights: LayerWeights, buffer: SymmBuffer) -> KernelWeights:
    l1, l2, l1_bias, l2_bias, shared_l1, shared_l2 = weights
    try:
        key = _facts(l1), _facts(l2), shared_l1 is None or _facts(shared_l1), shared_l2 is None or _facts(shared_l2)
    except (TypeError, ValueError, AttributeError, RuntimeError):
        weights.check(buffer)  # It names the argument.
        raise
    found: KernelWeights | None = buffer.checked_weights.get(key)
    if found is None:
        if len(buffer.checked_weights) == _MOST_REMEMBERED:
            buffer.checked_weights.clear()
        found = buffer.checked_weights[key] = _describe(weights, buffer)
    elif l1_bias is not None or l2_bias is not None:
        check_biases(l1_bias, l2_bias, buffer)
    return found


def _facts(pair: Pair) -> tuple[Any, ...]:
    """All that the checks depend on. A tensor that has lost its memory has lost its address."""
    a, b = pair
    return (
        (a.data_ptr(), a.shape, a.dtype, a.get_device(), a.is_contiguous()),
        (b.data_ptr(), b.shape, b.dtype, b.get_device(), b.is_contiguous()),
    )


def _describe(weights: LayerWeights, buffer: SymmBuffer) -> KernelWeights:
    shared_shapes, shared = weights.check(buffer), None
    if shared_shapes and weights.shared_l1 and weights.shared_l2:
        shared = (
            native_weights(weights.shared_l1, shared_shapes[0]),
            native_weights(weights.shared_l2, shared_shapes[1]),
        )
    routed = native_weights(weights.l1, buffer.weight_shapes[0]), native_weights(weights.l2, buffer.weight_shapes[1])
    return KernelWeights(routed, buffer.weight_shapes, shared, weights.spans())
