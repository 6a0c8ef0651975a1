"""Checks of a call's arguments against its buffer, shared by the fused and unfused paths."""

from typing import NamedTuple

import torch

from megamoe._runtime.checks import FLOATS, Inputs, Pair, Tokens, check_dense, check_tensor, check_tokens
from megamoe._runtime.memory import Span, overlap_error, overlaps, span_of, spared
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import WeightShape, check_packed, layer_shapes


def check_buffer(buffer: SymmBuffer) -> None:
    if not isinstance(buffer, SymmBuffer):
        raise TypeError(f"buffer is a {type(buffer).__name__}; pass the result of get_symm_buffer_for_mega_moe")
    buffer.native()


def check_capacity(name: str, num_tokens: int, buffer: SymmBuffer) -> None:
    if num_tokens > buffer.num_max_tokens_per_rank:
        raise ValueError(
            f"{name} has {num_tokens} tokens but the buffer holds {buffer.num_max_tokens_per_rank}; "
            f"create it on every rank with num_max_tokens_per_rank >= {num_tokens}"
        )


def check_inputs(x: Tokens, topk_idx: torch.Tensor, topk_weights: torch.Tensor, buffer: SymmBuffer) -> int:
    """Returns the number of tokens."""
    num_tokens = check_tokens("x", x, buffer.hidden, buffer.device).shape[0]
    check_capacity("x", num_tokens, buffer)
    check_routing(topk_idx, topk_weights, num_tokens, buffer)
    return num_tokens


def check_routing(topk_idx: torch.Tensor, topk_weights: torch.Tensor, num_tokens: int, buffer: SymmBuffer) -> None:
    slots = (num_tokens, buffer.num_topk)
    check_tensor("topk_idx", topk_idx, (torch.int64, torch.int32), slots, buffer.device)
    check_tensor("topk_weights", topk_weights, FLOATS, slots, buffer.device)


def check_staged_inputs(num_tokens: int, buffer: SymmBuffer) -> tuple[Pair, torch.Tensor, torch.Tensor]:
    """The buffer's own inputs, which a caller may have replaced where it meant to copy into them."""
    inputs = (buffer.x, buffer.x_sf), buffer.topk_idx, buffer.topk_weights
    if buffer.has_own_inputs():
        return inputs
    device, slots, tokens = buffer.device, ("capacity", buffer.num_topk), buffer.config.token_type
    for name, tensor, dtypes, shape in (
        ("buffer.x", buffer.x, (tokens.dtype,), ("capacity", buffer.hidden)),
        (
            "buffer.x_sf",
            buffer.x_sf,
            tuple(tokens.scale_formats.values()),
            ("capacity", tokens.scale_columns(buffer.hidden)),
        ),
        ("buffer.topk_idx", buffer.topk_idx, (torch.int64, torch.int32), slots),
        ("buffer.topk_weights", buffer.topk_weights, FLOATS, slots),
    ):
        rows = check_tensor(name, tensor, dtypes, shape, device).shape[0]
        if rows < num_tokens:
            raise ValueError(f"{name} has {rows} rows but y has {num_tokens}; copy into it, do not replace it")
    return inputs


def check_output(name: str, y: torch.Tensor, num_tokens: int | str, buffer: SymmBuffer) -> None:
    check_dense(name, check_tensor(name, y, (torch.bfloat16,), (num_tokens, buffer.hidden), buffer.device))


def make_output(out: torch.Tensor | None, num_tokens: int, buffer: SymmBuffer) -> torch.Tensor:
    if out is None:
        return torch.empty(num_tokens, buffer.hidden, dtype=torch.bfloat16, device=buffer.device)
    check_output("out", out, num_tokens, buffer)
    return out


def check_statistics(statistics: torch.Tensor | None, buffer: SymmBuffer) -> None:
    if statistics is not None:
        name = "cumulative_local_expert_recv_stats"
        check_tensor(name, statistics, (torch.int32,), (buffer.num_local_experts,), buffer.device)
        check_dense(name, statistics, alignment=4)


def check_layer_weights(l1: Pair, l2: Pair, buffer: SymmBuffer) -> None:
    up, down = buffer.weight_shapes
    for name, weights, wanted, other in (("l1_weights", l1, up, down), ("l2_weights", l2, down, up)):
        shape = check_packed(name, weights, buffer.device)
        if shape != wanted and shape != wanted.padded():
            remedy = (
                "pass l1 before l2"
                if shape == other.padded()
                else "pack this rank's experts, or create a buffer that fits"
            )
            raise ValueError(f"{name} holds {shape} but the buffer needs {wanted}; {remedy}")


def check_biases(l1_bias: torch.Tensor | None, l2_bias: torch.Tensor | None, buffer: SymmBuffer) -> None:
    if l1_bias is not None:
        check_tensor("l1_bias", l1_bias, FLOATS, buffer.weight_shapes[0][:2], buffer.device)
    if l2_bias is not None:
        check_tensor("l2_bias", l2_bias, FLOATS, buffer.weight_shapes[1][:2], buffer.device)


def check_shared_weights(l1: Pair | None, l2: Pair | None, buffer: SymmBuffer) -> tuple[WeightShape, WeightShape]:
    """Returns their shapes."""
    if l1 is None or l2 is None:
        raise TypeError("one of shared_l1_weights and shared_l2_weights is None; pass both, or neither")
    up = check_packed("shared_l1_weights", l1, buffer.device)
    down = check_packed("shared_l2_weights", l2, buffer.device)
    if up.experts > 1:
        raise ValueError(
            f"shared_l1_weights holds {up}, and only one shared expert is built; join them into a wider one, "
            "with all the gates and then all the ups in l1, and side by side along K in l2"
        )
    intermediate = up.rows // 2
    shapes = layer_shapes(1, buffer.hidden, intermediate)
    if (up, down) != shapes and (up, down) != (shapes[0].padded(), shapes[1].padded()):
        raise ValueError(
            f"shared_l1_weights holds {up} and shared_l2_weights {down}; "
            f"pass l1 before l2, both of one expert whose H is {buffer.hidden}"
        )
    if intermediate > (room := buffer.config.widest_intermediate):
        raise ValueError(
            f"shared_l1_weights has I = {intermediate} but the buffer has room for {room}; "
            f"create it on every rank with num_shared_experts={-(-intermediate // buffer.intermediate_hidden)}"
        )
    return shapes


class LayerWeights(NamedTuple):
    """All that a call takes of a layer."""

    l1: Pair
    l2: Pair
    l1_bias: torch.Tensor | None = None
    l2_bias: torch.Tensor | None = None
    shared_l1: Pair | None = None
    shared_l2: Pair | None = None

    def check(self, buffer: SymmBuffer) -> tuple[WeightShape, WeightShape] | None:
        """Returns the shared expert's shapes, if there is one."""
        l1, l2, l1_bias, l2_bias, shared_l1, shared_l2 = self
        check_layer_weights(l1, l2, buffer)
        check_biases(l1_bias, l2_bias, buffer)
        return None if shared_l1 is None and shared_l2 is None else check_shared_weights(shared_l1, shared_l2, buffer)

    def spans(self) -> list[Span]:
        """Of the packed weights."""
        return [span_of(part) for pair in (self.l1, self.l2, self.shared_l1, self.shared_l2) for part in pair or ()]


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
    x, topk_idx, topk_weights = inputs
    x = spared(output, x, True) if isinstance(x, torch.Tensor) else (spared(output, x[0]), spared(output, x[1]))
    return x, spared(output, topk_idx), spared(output, topk_weights)
