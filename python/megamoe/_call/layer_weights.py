"""A layer's weights as a call takes them, and their checks against the buffer."""

from typing import Any, NamedTuple

import torch

from megamoe._call.checks import check_room_for, check_shared_gate
from megamoe._runtime.checks import FLOATS, Inputs, Packed, Tokens, check_tensor, parts_of
from megamoe._runtime.memory import Span, overlap_error, overlaps, span_of, spared
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import Description, check_packed, layer_shapes
from megamoe.formats.table import tokens_for
from megamoe.formats.token_type import TokenType


class ExpertFacts(NamedTuple):
    """Of the routed experts, or of the shared one. The shapes have their true K."""

    up: Description
    down: Description
    tokens: TokenType


class LayerFacts(NamedTuple):
    routed: ExpertFacts
    shared: ExpertFacts | None

    def check_call(self, x: Tokens, shared_gate: torch.Tensor | None, num_tokens: int, buffer: SymmBuffer) -> None:
        """What changes from call to call."""
        if shared_gate is not None:
            check_shared_gate(shared_gate, self.shared is not None, num_tokens, buffer.device)
        if not isinstance(x, torch.Tensor):
            self.routed.tokens.check_takes(x, "l1_weights")
            if self.shared:
                self.shared.tokens.check_takes(x, "shared_l1_weights")


class LayerWeights(NamedTuple):
    """All that a call takes of a layer."""

    l1: Packed
    l2: Packed
    l1_bias: torch.Tensor | None = None
    l2_bias: torch.Tensor | None = None
    shared_l1: Packed | None = None
    shared_l2: Packed | None = None
    shared_gate: torch.Tensor | None = None

    def check(self, buffer: SymmBuffer, gated: bool) -> LayerFacts:
        routed = _check_routed(self.l1, self.l2, buffer, gated)
        self.check_biases(routed, buffer)
        if self.shared_l1 is None and self.shared_l2 is None:
            return LayerFacts(routed, None)
        return LayerFacts(routed, check_shared_weights(self.shared_l1, self.shared_l2, buffer, gated))

    def check_biases(self, routed: ExpertFacts, buffer: SymmBuffer) -> None:
        if self.l1_bias is not None:
            check_tensor("l1_bias", self.l1_bias, FLOATS, routed.up.shape[:2], buffer.device)
        if self.l2_bias is not None:
            check_tensor("l2_bias", self.l2_bias, FLOATS, routed.down.shape[:2], buffer.device)

    def multiplied(self) -> "LayerWeights":
        l1, l2, shared_l1, shared_l2 = map(as_multiplied, (self.l1, self.l2, self.shared_l1, self.shared_l2))
        return LayerWeights(l1, l2, self.l1_bias, self.l2_bias, shared_l1, shared_l2, self.shared_gate)

    def spans(self) -> list[Span]:
        """Of the packed weights."""
        matrices = self.l1, self.l2, self.shared_l1, self.shared_l2
        return [span_of(part) for each in matrices if each is not None for part in parts_of(each)]


def as_multiplied(weights: Any) -> Any:
    """A layer's parameter may be kept in more bits than the kernel takes."""
    is_master = isinstance(weights, torch.Tensor) and weights.dtype in FLOATS and weights.dtype != torch.bfloat16
    return weights.bfloat16() if is_master else weights


def _check_routed(l1: Packed, l2: Packed, buffer: SymmBuffer, gated: bool) -> ExpertFacts:
    found = check_packed("l1_weights", l1, buffer.device, gated), check_packed("l2_weights", l2, buffer.device)
    sizes = buffer.num_local_experts, buffer.hidden, buffer.intermediate_hidden
    up, down = layer_shapes(*sizes, gated)
    for name, description, wanted, other in (("l1_weights", found[0], up, down), ("l2_weights", found[1], down, up)):
        if not description.holds(wanted):
            remedy = "pack this rank's experts, or create a buffer that fits"
            if description.shape[:3] == other.padded(description.packing)[:3] and not found[1].holds(down):
                remedy = "pass l1 before l2"
            elif wanted is up and description.shape[:3] == layer_shapes(*sizes, not gated)[0].padded(found[0][1])[:3]:
                remedy = _say_what_the_activation_needs(gated)
            raise ValueError(f"{name} holds {description.shape} but the buffer needs {wanted}; {remedy}")
    return _facts("", Description(up, found[0].packing), Description(down, found[1].packing), buffer)


def _say_what_the_activation_needs(gated: bool) -> str:
    if gated:
        return "the activation has a gate, so pass gate and up rows, or activation='relu2'"
    return "the activation has no gate, so pass [experts, I, H] transformed with gated=False, or another activation"


def check_one_expert(
    l1: Packed, l2: Packed, hidden: int, device: torch.device, gated: bool, prefix: str
) -> ExpertFacts:
    up, down = check_packed(f"{prefix}l1_weights", l1, device, gated), check_packed(f"{prefix}l2_weights", l2, device)
    if up.shape.experts > 1:
        raise ValueError(
            f"{prefix}l1_weights holds {up.shape}, and only one shared expert is built; join them into a wider one, "
            "with all the gates and then all the ups in l1, and side by side along K in l2"
        )
    shapes, others = (layer_shapes(1, hidden, up.shape.rows // (1 + each), each) for each in (gated, not gated))
    if not (up.holds(shapes[0]) and down.holds(shapes[1])):
        remedy = f"pass l1 before l2, both of one expert whose H is {hidden}"
        raise ValueError(
            f"{prefix}l1_weights holds {up.shape} and {prefix}l2_weights {down.shape}; "
            + (_say_what_the_activation_needs(gated) if down.holds(others[1]) else remedy)
        )
    return _facts(prefix, Description(shapes[0], up.packing), Description(shapes[1], down.packing), None)


def check_shared_weights(l1: Packed | None, l2: Packed | None, buffer: SymmBuffer, gated: bool) -> ExpertFacts:
    if l1 is None or l2 is None:
        raise TypeError("one of shared_l1_weights and shared_l2_weights is None; pass both, or neither")
    facts = check_one_expert(l1, l2, buffer.hidden, buffer.device, gated, "shared_")
    if (intermediate := facts.down.shape.k) > (room := buffer.config.widest_intermediate):
        raise ValueError(
            f"shared_l1_weights has I = {intermediate} but the buffer has room for {room}; "
            f"create it on every rank with num_shared_experts={-(-intermediate // buffer.intermediate_hidden)}"
        )
    return _facts("shared_", facts.up, facts.down, buffer)


def _facts(prefix: str, up: Description, down: Description, buffer: SymmBuffer | None) -> ExpertFacts:
    tokens = tokens_for(up.packing)
    if (other := tokens_for(down.packing)) is not tokens:
        raise ValueError(
            f"{prefix}l1_weights is {up.packing}, which takes {tokens.name.upper()} tokens, and {prefix}l2_weights is "
            f"{down.packing}, which takes {other.name.upper()}; transform both with the same encoding"
        )
    if buffer is not None:
        check_room_for(tokens, f"{prefix}l1_weights is {up.packing}, which takes", buffer)
    return ExpertFacts(up, down, tokens)


def clear_of(
    name: str, y: torch.Tensor, inputs: Inputs, weights: LayerWeights, spans: list[Span], counts: torch.Tensor | None
) -> Inputs:
    """For a caller's own output: inputs that it does not overlap. `spans` are the weights'."""
    first, last = output = span_of(y)
    for start, end in spans:
        if start < last and end > first:
            raise overlap_error(name, "the layer's weights")
    for tensor in (weights.l1_bias, weights.l2_bias, counts):
        if tensor is not None and overlaps(output, tensor):
            raise overlap_error(name, "the layer's biases or statistics")
    if weights.shared_gate is not None and overlaps(output, weights.shared_gate):
        raise overlap_error(name, "shared_gate")
    x, topk_idx, topk_weights = inputs
    x = spared(output, x, True) if isinstance(x, torch.Tensor) else (spared(output, x[0]), spared(output, x[1]))
    return x, spared(output, topk_idx), spared(output, topk_weights)
