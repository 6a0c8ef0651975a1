"""A layer's packed weights as the fused kernel takes them. Their checks are remembered, to keep calls short."""

from typing import Any, NamedTuple

import torch

from megamoe import _native
from megamoe._call.layer_weights import LayerFacts, LayerWeights
from megamoe._runtime.checks import Packed
from megamoe._runtime.memory import Span
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import native_weights

NativePair = tuple[_native.PackedWeights, _native.PackedWeights]

_MOST_REMEMBERED = 1024  # layers a buffer


class KernelWeights(NamedTuple):
    """It holds only numbers, so it keeps no tensor alive."""

    facts: LayerFacts
    routed: NativePair  # without their biases
    shared: NativePair | None
    spans: list[Span]


def kernel_weights(weights: LayerWeights, buffer: SymmBuffer, gated: bool) -> KernelWeights:
    l1, l2, l1_bias, l2_bias, shared_l1, shared_l2, _ = weights
    try:
        key = gated, _key(l1), _key(l2), shared_l1 is None or _key(shared_l1), shared_l2 is None or _key(shared_l2)
    except (TypeError, ValueError, AttributeError, RuntimeError):
        weights.check(buffer, gated)  # It names the argument.
        raise
    found: KernelWeights | None = buffer.checked_weights.get(key)
    if found is None:
        if len(buffer.checked_weights) == _MOST_REMEMBERED:
            buffer.checked_weights.clear()
        found = buffer.checked_weights[key] = _describe(weights, buffer, gated)
    elif l1_bias is not None or l2_bias is not None:
        weights.check_biases(found.facts.routed, buffer)
    return found


def _key(packed: Packed) -> tuple[Any, ...]:
    """All that the checks depend on. A tensor that has lost its memory has lost its address."""
    if type(packed) is not tuple and isinstance(packed, torch.Tensor):  # The first test is the quicker.
        return packed.data_ptr(), packed.shape, packed.dtype, packed.get_device(), packed.is_contiguous()
    a, b = packed
    is_contiguous = a.is_contiguous() and b.is_contiguous()
    return a.data_ptr(), b.data_ptr(), a.shape, b.shape, a.dtype, b.dtype, a.get_device(), b.get_device(), is_contiguous


def _describe(weights: LayerWeights, buffer: SymmBuffer, gated: bool) -> KernelWeights:
    facts, shared = weights.check(buffer, gated), None
    if facts.shared and weights.shared_l1 is not None and weights.shared_l2 is not None:
        shared = (
            native_weights(weights.shared_l1, *facts.shared.up),
            native_weights(weights.shared_l2, *facts.shared.down),
        )
    routed = native_weights(weights.l1, *facts.routed.up), native_weights(weights.l2, *facts.routed.down)
    return KernelWeights(facts, routed, shared, weights.spans())
