"""The layer as separate kernels, with the same bits as the fused one.

Between dispatch and combine, rows are sorted by expert. `rows_per_expert` (int32 [experts], on the
device) counts them, and each expert's rows start at the next multiple of ROW_ALIGNMENT. What the
other rows hold is unspecified. Nothing here waits for the device, so all of it can be captured.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._call.activation import Activation
from megamoe._call.checks import (
    check_buffer,
    check_capacity,
    check_inputs,
    check_room_for,
    check_shared_gate,
    check_statistics,
    make_output,
)
from megamoe._call.exchange import Dispatched, combine_on, dispatch_on
from megamoe._call.gradients import refuse_gradient
from megamoe._call.identity import Identity
from megamoe._call.layer_weights import LayerFacts, LayerWeights, check_one_expert, clear_of
from megamoe._native import ROW_ALIGNMENT
from megamoe._runtime.checks import (
    FLOATS,
    Inputs,
    Packed,
    Tokens,
    check_dense,
    check_features,
    check_range,
    check_rows,
    check_tensor,
    check_tokens,
    parts_of,
)
from megamoe._runtime.devices import backend_for, require_supported, resolve_num_sms
from megamoe._runtime.memory import awaiting_collectives, overlap_error, overlaps, span_of, spared
from megamoe._runtime.operands import Operands
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import check_packed, native_weights
from megamoe.formats.table import DEFAULT_TOKENS, token_type_of, tokens_for
from megamoe.formats.token_type import TokenType
from megamoe.staged import StagedTokens, stage_tokens
from megamoe.transports.protocol import SharedRows
from megamoe.transports.workspace import Workspace

__all__ = [
    "ROW_ALIGNMENT",
    "Dispatched",
    "StagedTokens",
    "combine",
    "dispatch",
    "grouped_gemm",
    "moe",
    "shared_expert",
    "stage_tokens",
    "swiglu",
]


@awaiting_collectives
def dispatch(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    tag: int = 0,
    token_dtype: torch.dtype | None = None,
) -> Dispatched:
    """Brings each token to the ranks of its experts, as `token_dtype` or else the buffer's. Every rank must call.

    The host never learns the counts, so the result has room for the worst routing.
    """
    check_buffer(buffer)
    check_inputs(x, topk_idx, topk_weights, buffer)
    check_statistics(cumulative_local_expert_recv_stats, buffer)
    tokens = buffer.token_type if token_dtype is None else token_type_of(token_dtype)
    check_room_for(tokens, "the call asks for", buffer)
    tokens.check_takes(x, f"token_dtype={tokens.dtype}")
    identity = Identity(tag).source(buffer, tokens)
    received = dispatch_on((x, topk_idx, topk_weights), tokens, buffer, cumulative_local_expert_recv_stats, identity)
    refuse_gradient(received.tokens.scales, x)
    refuse_gradient(received.routing_weights, topk_weights)
    return received


@awaiting_collectives
def grouped_gemm(
    tokens: StagedTokens | Tokens,
    weights: Packed,
    rows_per_expert: torch.Tensor,
    *,
    num_sms: int | None = None,
    bias: torch.Tensor | None = None,
    bias_factors: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiplies each expert's rows by its packed weights: BF16 [rows, N], in the original order of N.

    `bias` is [experts, N]. A second projection scales it by `bias_factors`, the rows' routing weights.
    """
    shape, packing = check_packed("weights", weights, None)
    device = parts_of(weights)[0].device
    require_supported("the device of weights", device)
    check_range("the number of experts in weights", shape.experts, 1, _native.MAX_EXPERTS)
    check_features("K of weights", shape.k)
    check_range("N of weights", shape.rows, _native.FEATURE_STEP, 2 * _native.MAX_FEATURES)
    check_tensor("rows_per_expert", rows_per_expert, [torch.int32], (shape.experts,), device)
    num_workers = resolve_num_sms(num_sms, device)
    tokens = _staged_for(tokens, tokens_for(packing), shape.k, device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, (shape.experts, shape.rows), device)
    if bias_factors is not None:
        check_tensor("bias_factors", bias_factors, FLOATS, (tokens.num_rows,), device)
        if missing := -tokens.num_rows % ROW_ALIGNMENT:  # The kernel reads whole runs of rows.
            bias_factors = torch.nn.functional.pad(bias_factors, (0, missing))
    if out is None:
        out = torch.empty((tokens.num_rows, shape.rows), dtype=torch.bfloat16, device=device)
    else:
        check_dense("out", check_tensor("out", out, [torch.bfloat16], (tokens.num_rows, shape.rows), device))
        inputs = tokens.codes, tokens.scales, *parts_of(weights), rows_per_expert, bias, bias_factors
        if any(overlaps(span_of(out), tensor) for tensor in inputs):
            raise overlap_error("out", "an input")
    operands = Operands()
    backend_for(device).gemm(
        tokens=tokens.native(),
        weights=native_weights(weights, shape, packing, operands.bias(bias)),
        grouping=operands.grouping(rows_per_expert, tokens.num_rows),
        out=out.data_ptr(),
        num_workers=num_workers,
        bias_factors=0 if bias_factors is None else operands.address(bias_factors, torch.float32),
    )
    return refuse_gradient(out, tokens.scales, weights, bias, bias_factors)


def _staged_for(tokens: StagedTokens | Tokens, wanted: TokenType, k: int, device: torch.device) -> StagedTokens:
    if isinstance(tokens, StagedTokens):
        if tokens.dtype == wanted.dtype:
            tokens.check("tokens", k, device)
            return tokens
        if token_type_of(tokens.dtype).has_scales:
            raise TypeError(
                f"tokens is staged as {tokens.dtype}, but weights takes {wanted.dtype}; "
                f"make it with token_dtype={wanted.dtype}"
            )
        # Quantizing BF16 rows here gives the bits of doing so before the dispatch.
        tokens = refuse_gradient(tokens.to_rows()[0], tokens.scales)
    # Packed weights do not say whether their last K block is half full.
    spare = wanted.block_k - _native.FEATURE_STEP
    is_short = check_tokens("tokens", tokens, "K", device).shape[1] == k - spare
    check_tokens("tokens", tokens, k - is_short * spare, device)
    wanted.check_takes(tokens, "weights")
    return stage_tokens(tokens, token_dtype=wanted.dtype)


@awaiting_collectives
def swiglu(
    gate_up: torch.Tensor,
    routing_weights: torch.Tensor,
    rows_per_expert: torch.Tensor,
    *,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
    token_dtype: torch.dtype = DEFAULT_TOKENS.dtype,
) -> StagedTokens:
    """The activation times the routing weight, rounded to `token_dtype`.

    `gate_up` is BF16 [rows, 2 * I], gates first, or [rows, I] for an activation with no gate.
    """
    function = Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math).native()
    rows, width = check_tensor("gate_up", gate_up, [torch.bfloat16], ("rows", "2 * I")).shape
    device = gate_up.device
    require_supported("the device of gate_up", device)
    check_rows("gate_up", rows)
    halves = 1 + function.is_gated
    step = halves * _native.FEATURE_STEP
    check_range("the width of gate_up", width, step, halves * _native.MAX_FEATURES, step)
    check_tensor("routing_weights", routing_weights, FLOATS, (rows,), device)
    check_tensor("rows_per_expert", rows_per_expert, [torch.int32], ("experts",), device)
    check_range("the length of rows_per_expert", len(rows_per_expert), 0, _native.MAX_EXPERTS)
    return _activate(gate_up, routing_weights, rows_per_expert, function, token_type_of(token_dtype))


def _activate(
    gate_up: torch.Tensor,
    routing_weights: torch.Tensor,
    rows_per_expert: torch.Tensor,
    activation: _native.Activation,
    tokens: TokenType,
) -> StagedTokens:
    rows, intermediate, device = len(gate_up), gate_up.shape[1] // (1 + activation.is_gated), gate_up.device
    staged = StagedTokens.empty(rows, intermediate, device, tokens.dtype)
    operands = Operands()
    backend_for(device).swiglu(
        token_type=tokens.id,
        gate_up=operands.address(gate_up),
        routing_weights=operands.words(routing_weights, torch.float32),
        intermediate=intermediate,
        grouping=operands.grouping(rows_per_expert, rows),
        activation=activation,
        out=staged.native(),
    )
    refuse_gradient(staged.scales, gate_up, routing_weights)
    return staged


@awaiting_collectives
def shared_expert(
    x: Tokens,
    l1_weights: Packed,
    l2_weights: Packed,
    *,
    num_sms: int | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
) -> torch.Tensor:
    """One expert on every token, as BF16 [tokens, H]. It involves no other rank."""
    function = Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math).native()
    values = check_tokens("x", x, "H", None)
    tokens = check_one_expert(l1_weights, l2_weights, values.shape[1], values.device, function.is_gated, "").tokens
    tokens.check_takes(x, "l1_weights")
    return _run_one_expert(x, tokens, l1_weights, l2_weights, function, num_sms)


def shared_rows_of(
    x: Tokens, weights: LayerWeights, facts: LayerFacts, activation: _native.Activation, num_sms: int
) -> SharedRows:
    if facts.shared is None or weights.shared_l1 is None or weights.shared_l2 is None:
        return SharedRows()
    rows = _run_one_expert(x, facts.shared.tokens, weights.shared_l1, weights.shared_l2, activation, num_sms)
    return SharedRows(rows, weights.shared_gate)


def _run_one_expert(
    x: Tokens,
    token_type: TokenType,
    l1_weights: Packed,
    l2_weights: Packed,
    activation: _native.Activation,
    num_sms: int | None,
) -> torch.Tensor:
    tokens = stage_tokens(x, token_dtype=token_type.dtype)
    num_rows, device = tokens.num_rows, tokens.codes.device
    counts = torch.full((1,), num_rows, dtype=torch.int32, device=device)
    ones = torch.ones(num_rows + 1, dtype=torch.float32, device=device)[1:]  # A rank with no tokens loads the fill too.
    hidden = _activate(grouped_gemm(tokens, l1_weights, counts, num_sms=num_sms), ones, counts, activation, token_type)
    return grouped_gemm(hidden, l2_weights, counts, num_sms=num_sms)


@awaiting_collectives
def combine(
    rows: torch.Tensor,
    dispatched: Dispatched,
    buffer: SymmBuffer,
    *,
    shared_rows: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sends BF16 [rows, H] home and sums each token's rows, applying no weights. Every rank must call.

    `shared_rows`, from `shared_expert`, is added last, times `shared_gate` if that is given.
    """
    check_buffer(buffer)
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched is a {type(dispatched).__name__}; pass the result of megamoe.unfused.dispatch")
    device, topk_idx = buffer.device, dispatched.topk_idx
    num_rows = len(check_tensor("dispatched.homes", dispatched.homes, [torch.int32], ("rows",), device))
    check_rows("dispatched.homes", num_rows)
    check_tensor(
        "dispatched.rows_per_expert", dispatched.rows_per_expert, [torch.int32], (buffer.num_local_experts,), device
    )
    check_tensor("dispatched.topk_idx", topk_idx, [torch.int64, torch.int32], ("tokens", buffer.num_topk), device)
    check_capacity("dispatched.topk_idx", len(topk_idx), buffer)
    check_tensor("rows", rows, [torch.bfloat16], (num_rows, buffer.hidden), device)
    if shared_rows is not None:
        check_tensor("shared_rows", shared_rows, [torch.bfloat16], (len(topk_idx), buffer.hidden), device)
    if shared_gate is not None:
        check_shared_gate(shared_gate, shared_rows is not None, len(topk_idx), device)
    y = make_output(out, len(topk_idx), buffer)
    if out is not None:
        output = span_of(out)
        if overlaps(output, dispatched.homes) or overlaps(output, dispatched.rows_per_expert):
            raise overlap_error("out", "dispatched")
        rows, topk_idx = spared(output, rows), spared(output, topk_idx)
        shared_rows = None if shared_rows is None else spared(output, shared_rows, may_be_output=True)
        shared_gate = None if shared_gate is None else spared(output, shared_gate)
    combine_on(rows, replace(dispatched, topk_idx=topk_idx), buffer, SharedRows(shared_rows, shared_gate), y)
    return refuse_gradient(y, rows, shared_rows, shared_gate)


@awaiting_collectives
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
    """`megamoe.moe` as five launches, after those of `shared_expert`."""
    # The later steps' arguments are checked first: peers cannot take back a dispatch.
    check_buffer(buffer)
    y = make_output(out, check_inputs(x, topk_idx, topk_weights, buffer), buffer)
    weights = LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights, shared_gate)
    function = Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math).native()
    facts, statistics = weights.check(buffer, function.is_gated), cumulative_local_expert_recv_stats
    facts.check_call(x, shared_gate, len(y), buffer)
    check_statistics(statistics, buffer)
    identity = Identity(tag).source(buffer, facts.routed.tokens)
    own: Inputs = x, topk_idx, topk_weights
    if out is not None:
        own = clear_of("out", out, own, weights, weights.spans(), statistics)
    with torch.no_grad():
        buffer.run_layer(_UnfusedExperts(weights, facts, function, statistics), own, identity, y)
    return refuse_gradient(y, x, topk_weights, *weights)


class _UnfusedExperts(NamedTuple):
    weights: LayerWeights
    facts: LayerFacts
    activation: _native.Activation
    statistics: torch.Tensor | None

    @property
    def token_type(self) -> TokenType:
        return self.facts.routed.tokens

    @property
    def has_shared_tiles(self) -> bool:
        return False

    def run(
        self, on: Workspace, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor, with_shared: bool
    ) -> None:
        weights, _, activation, statistics = self
        shared = self.run_shared(inputs[0], on.num_sms) if with_shared else SharedRows()
        received = dispatch_on(inputs, self.token_type, on, statistics, identity)
        counts, factors = received.rows_per_expert, received.routing_weights
        gate_up = grouped_gemm(received.tokens, weights.l1, counts, num_sms=on.num_sms, bias=weights.l1_bias)
        hidden = _activate(gate_up, factors, counts, activation, self.token_type)
        del gate_up
        rows = grouped_gemm(hidden, weights.l2, counts, num_sms=on.num_sms, bias=weights.l2_bias, bias_factors=factors)
        combine_on(rows, received, on, shared, y)

    def run_shared(self, x: Tokens, num_sms: int) -> SharedRows:
        return shared_rows_of(x, self.weights, self.facts, self.activation, num_sms)
