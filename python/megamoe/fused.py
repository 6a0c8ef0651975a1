"""The two entry points of the fused kernel, and the operator that stands for `moe` in a compiled graph."""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from megamoe import _native
from megamoe._call.activation import Activation
from megamoe._call.checks import (
    check_buffer,
    check_capacity,
    check_inputs,
    check_output,
    check_staged_inputs,
    check_statistics,
    make_output,
)
from megamoe._call.gradients import refuse_gradient, refuse_tangents
from megamoe._call.identity import Identity
from megamoe._call.kernel_weights import KernelWeights, kernel_weights
from megamoe._call.layer_weights import LayerWeights, clear_of
from megamoe._runtime.checks import Inputs, Packed, Tokens, check_choice, check_pair, check_tensor
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands, optional_address
from megamoe._runtime.tracing import is_watched
from megamoe._training.operator import Learner, attach_backward, has_backward
from megamoe.buffer import SymmBuffer, buffer_numbered
from megamoe.formats.packed import native_weights
from megamoe.formats.token_type import TokenType
from megamoe.transports.protocol import SharedRows
from megamoe.transports.workspace import NO_IDENTITY, NO_TIMELINE, Workspace
from megamoe.unfused import shared_rows_of


def moe(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    l1_weights: Packed,
    l2_weights: Packed,
    buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
    l1_bias: torch.Tensor | None = None,
    l2_bias: torch.Tensor | None = None,
    shared_l1_weights: Packed | None = None,
    shared_l2_weights: Packed | None = None,
    shared_gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    tag: int = 0,
) -> torch.Tensor:
    """Runs the layer on this rank's tokens, and returns BF16 [tokens, H].

    Every rank of the buffer must call, also with no tokens. `x` is BF16 [tokens, H] or the result of
    `quantize_fp8`. An id outside [0, num_experts) marks an unused slot. The call fails unless `tag` is the same
    on every rank, so a number for each layer catches ranks that are out of step. `shared_gate`, one number a token,
    scales the shared expert's rows. With BF16 tensors for weights it is differentiable: see docs/training.md.
    """
    return call_layer(
        (x, topk_idx, topk_weights),
        LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights, shared_gate),
        buffer,
        cumulative_local_expert_recv_stats,
        Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math),
        Identity(tag),
        out,
    )


def call_layer(
    inputs: Inputs,
    weights: LayerWeights,
    buffer: SymmBuffer,
    statistics: torch.Tensor | None,
    activation: Activation,
    identity: Identity,
    out: torch.Tensor | None,
    learner: Learner | None = None,
) -> torch.Tensor:
    """Runs the layer, and ties its output to its backward pass, or to the refusal of one."""
    x, topk_idx, topk_weights = inputs
    if forward_ad._current_level >= 0:
        refuse_tangents(x, topk_weights, *(learner.weights if learner else weights))
    if not (torch.is_grad_enabled() and has_backward(x, topk_weights, weights, learner)):
        y = _forward(inputs, weights, buffer, statistics, activation, identity, out)
        y = refuse_gradient(y, x, topk_weights, *weights)
        return y if out is None or y is out else _check_out(out, y).copy_(y)
    if out is not None:
        _check_out(out, x)
        inputs = out.clone() if out is x else x, topk_idx, topk_weights  # The backward pass reads x again.
    y = _forward(inputs, weights, buffer, statistics, activation, identity, None)
    y = attach_backward(y, inputs, learner or Learner(weights, None), buffer, activation, identity)
    return y if out is None else out.copy_(y)


def _check_out(out: torch.Tensor, like: Any) -> torch.Tensor:
    return check_tensor("out", out, [torch.bfloat16], tuple(like.shape), like.device, for_kernel=False)


def _forward(
    inputs: Inputs,
    weights: LayerWeights,
    buffer: SymmBuffer,
    statistics: torch.Tensor | None,
    activation: Activation,
    identity: Identity,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Directly, or if anything records operators, as the operator, which leaves `out` alone."""
    if not is_watched():
        return _run(inputs, weights, buffer, statistics, activation, identity, out)
    l1, l2, l1_bias, l2_bias, shared_l1, shared_l2, shared_gate = weights
    y: torch.Tensor = torch.ops.megamoe.moe(
        *operator_arguments(*inputs, l1, l2, buffer),
        statistics,
        _detached(l1_bias),
        _detached(l2_bias),
        *_as_two(shared_l1),
        *_as_two(shared_l2),
        *identity,
        _detached(shared_gate),
        **activation.keywords(),
        fast_math=activation.fast_math,
    )
    return y


def operator_arguments(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    l1_weights: Packed,
    l2_weights: Packed,
    buffer: SymmBuffer,
) -> tuple[torch.Tensor | int | None, ...]:
    """The positional arguments of `moe` as `torch.ops.megamoe.moe` takes them."""
    values, scales = (x, None) if isinstance(x, torch.Tensor) else check_pair("x", x, "pass BF16, or (FP8, scales)")
    if values.dtype == torch.float8_e4m3fn:
        values = values.view(torch.uint8)  # PyTorch's checks of an operator cannot compare FP8.
    inputs = values.detach(), _detached(scales), topk_idx, topk_weights.detach()
    return *inputs, *_as_two(l1_weights), *_as_two(l2_weights), buffer.number, buffer.order


def _detached(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach()


def _as_two(weights: Packed | None) -> tuple[torch.Tensor | None, ...]:
    return (_detached(weights), None) if weights is None or isinstance(weights, torch.Tensor) else tuple(weights)


def _as_one(blocks: torch.Tensor | None, row_scales: torch.Tensor | None) -> Any:
    """The layer's checks name what is wrong with any other combination."""
    return blocks if row_scales is None else (blocks, row_scales)


@torch.library.custom_op("megamoe::moe", mutates_args=("buffer_order", "cumulative_local_expert_recv_stats"))
def _operator(
    x: torch.Tensor,
    x_sf: torch.Tensor | None,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    l1_blocks: torch.Tensor,
    l1_row_scales: torch.Tensor | None,
    l2_blocks: torch.Tensor,
    l2_row_scales: torch.Tensor | None,
    buffer_number: int,
    buffer_order: torch.Tensor,
    cumulative_local_expert_recv_stats: torch.Tensor | None,
    l1_bias: torch.Tensor | None = None,
    l2_bias: torch.Tensor | None = None,
    shared_l1_blocks: torch.Tensor | None = None,
    shared_l1_row_scales: torch.Tensor | None = None,
    shared_l2_blocks: torch.Tensor | None = None,
    shared_l2_row_scales: torch.Tensor | None = None,
    tag: int = 0,
    ordinal: int = 0,
    slots: torch.Tensor | None = None,
    placement: torch.Tensor | None = None,
    num_logical_experts: int = 0,
    shared_gate: torch.Tensor | None = None,
    *,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
) -> torch.Tensor:
    tokens = x if x_sf is None else (x.view(torch.float8_e4m3fn) if x.dtype == torch.uint8 else x, x_sf)
    routed = _as_one(l1_blocks, l1_row_scales), _as_one(l2_blocks, l2_row_scales)
    shared = _as_one(shared_l1_blocks, shared_l1_row_scales), _as_one(shared_l2_blocks, shared_l2_row_scales)
    return _run(
        (tokens, topk_idx, topk_weights),
        LayerWeights(*routed, l1_bias, l2_bias, *shared, shared_gate),
        buffer_numbered(buffer_number),
        cumulative_local_expert_recv_stats,
        Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math),
        Identity(tag, ordinal, slots, placement, num_logical_experts),
        None,
    )


@_operator.register_fake
def _(x: torch.Tensor, *arguments: object, **options: object) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=torch.bfloat16)


@awaiting_collectives
def _run(
    inputs: Inputs,
    weights: LayerWeights,
    buffer: SymmBuffer,
    statistics: torch.Tensor | None,
    activation: Activation,
    identity: Identity,
    out: torch.Tensor | None,
) -> torch.Tensor:
    check_buffer(buffer)
    y = make_output(out, check_inputs(*inputs, buffer), buffer)
    _launch(y, None if out is None else "out", inputs, weights, buffer, statistics, activation, identity)
    return y


@awaiting_collectives
def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Packed,
    l2_weights: Packed,
    buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: tuple[int, int, int] = (1, 1, 32),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
    l1_bias: torch.Tensor | None = None,
    l2_bias: torch.Tensor | None = None,
    shared_l1_weights: Packed | None = None,
    shared_l2_weights: Packed | None = None,
    shared_gate: torch.Tensor | None = None,
    tag: int = 0,
) -> None:
    """Runs the layer on the first len(y) rows of the buffer's x, x_sf, topk_idx and topk_weights, into y."""
    check_buffer(buffer)
    check_output("y", y, "tokens", buffer)
    check_capacity("y", num_tokens := y.shape[0], buffer)
    check_choice("recipe", tuple(recipe) if isinstance(recipe, list) else recipe, [(1, 1, 32)])
    inputs = check_staged_inputs(num_tokens, buffer)
    statistics = cumulative_local_expert_recv_stats
    weights = LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights, shared_gate)
    _launch(
        y,
        "y",
        inputs,
        weights,
        buffer,
        statistics,
        Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math),
        Identity(tag),
    )
    refuse_gradient(y, inputs[0], inputs[2], *weights)


def _launch(
    y: torch.Tensor,
    name_of_y: str | None,
    inputs: Inputs,
    weights: LayerWeights,
    buffer: SymmBuffer,
    statistics: torch.Tensor | None,
    activation: Activation,
    identity: Identity,
) -> None:
    """`y` has a name if it is the caller's."""
    function = activation.native()
    packed = kernel_weights(weights, buffer, function.is_gated)
    packed.facts.check_call(inputs[0], weights.shared_gate, y.shape[0], buffer)
    check_statistics(statistics, buffer)
    source = identity.source(buffer, packed.facts.routed.tokens)
    if name_of_y:
        inputs = clear_of(name_of_y, y, inputs, weights, packed.spans, statistics)
    buffer.run_layer(_FusedExperts(weights, packed, function, statistics), identity.place(inputs, buffer), source, y)


class _FusedExperts(NamedTuple):
    weights: LayerWeights
    packed: KernelWeights
    activation: _native.Activation
    statistics: torch.Tensor | None

    @property
    def token_type(self) -> TokenType:
        return self.packed.facts.routed.tokens

    @property
    def has_shared_tiles(self) -> bool:
        shared = self.packed.facts.shared
        return shared is not None and shared.tokens is self.token_type

    def run(
        self, on: Workspace, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor, with_shared: bool
    ) -> None:
        weights, (facts, (up, down), shared, _), activation, statistics = self
        x, topk_idx, topk_weights = inputs
        operands = Operands()
        if weights.l1_bias is not None:
            up = native_weights(weights.l1, *facts.routed.up, operands.bias(weights.l1_bias))
        if weights.l2_bias is not None:
            down = native_weights(weights.l2, *facts.routed.down, operands.bias(weights.l2_bias))
        tokens, routing = operands.tokens(x), operands.routing(topk_idx, topk_weights, y.shape[0])
        rows, addresses = None, (0, 0)
        if not with_shared:
            shared = None
        elif shared and facts.shared:
            if not self.has_shared_tiles:
                rows, shared = torch.empty_like(y), None
                self._run_shared_alone(on, tokens, rows)
            addresses = SharedRows(rows, weights.shared_gate).addresses(operands)
        rest = y.data_ptr(), optional_address(statistics), on.timeline, shared, *addresses, identity
        on.run(lambda backend, rank: backend.fused(rank, tokens, routing, up, down, activation, *rest), routing)

    def _run_shared_alone(self, on: Workspace, tokens: _native.TokenRows, rows: torch.Tensor) -> None:
        """A launch has one token type. So this one runs the shared expert as a layer of one rank and one expert."""
        facts, weights = self.packed.facts.shared, self.packed.shared
        assert facts and weights
        routing = Operands().routing(on.only_expert, on.unit_weights, len(rows))
        arguments = tokens, routing, *weights, self.activation, rows.data_ptr(), 0, NO_TIMELINE, None, 0, 0, NO_IDENTITY
        on.run_alone(lambda backend, rank: backend.fused(rank.alone(facts.down.shape.k), *arguments))

    def run_shared(self, x: Tokens, num_sms: int) -> SharedRows:
        return shared_rows_of(x, self.weights, self.packed.facts, self.activation, num_sms)
