"""The layer as separate kernels, with the same bits as the fused one.

Between dispatch and combine, rows are sorted by expert. `rows_per_expert` (int32 [experts], on the
device) counts them, and each expert's rows start at the next multiple of ROW_ALIGNMENT. What the
other rows hold is unspecified. Nothing here waits for the device, so all of it can be captured.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._call.activation import Activation
from megamoe._call.checks import (
    LayerWeights,
    check_buffer,
    check_capacity,
    check_inputs,
    check_statistics,
    clear_of,
    make_output,
)
from megamoe._call.gradients import refuse_gradient
from megamoe._call.identity import Identity
from megamoe._native import ROW_ALIGNMENT
from megamoe._runtime.checks import (
    FLOATS,
    Inputs,
    Pair,
    Tokens,
    check_dense,
    check_features,
    check_range,
    check_rows,
    check_tensor,
    check_tokens,
)
from megamoe._runtime.devices import backend_for, require_supported, resolve_num_sms
from megamoe._runtime.memory import awaiting_collectives, overlap_error, overlaps, span_of, spared
from megamoe._runtime.operands import Operands, optional_address
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import check_packed, native_weights
from megamoe.staged import StagedTokens, stage_tokens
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


@dataclass(frozen=True)
class Dispatched:
    """A row for each slot, on any rank, that chose one of this rank's experts."""

    tokens: StagedTokens
    routing_weights: torch.Tensor  # float32 [rows]
    rows_per_expert: torch.Tensor  # int32 [local experts]; -1 if the call failed
    homes: torch.Tensor  # int32 [rows]: rank * 2^24 + token * topk + choice
    topk_idx: torch.Tensor  # of this rank's own tokens, which combine reads again


@awaiting_collectives
def dispatch(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    tag: int = 0,
) -> Dispatched:
    """Brings each token, as FP8, to the ranks of its experts. Every rank must call.

    The host never learns the counts, so the result has room for the worst routing.
    """
    check_buffer(buffer)
    check_inputs(x, topk_idx, topk_weights, buffer)
    check_statistics(cumulative_local_expert_recv_stats, buffer)
    return _dispatch(
        (x, topk_idx, topk_weights), buffer, cumulative_local_expert_recv_stats, Identity(tag).source(buffer)
    )


def _dispatch(
    inputs: Inputs, on: SymmBuffer | Workspace, statistics: torch.Tensor | None, identity: _native.IdentitySource
) -> Dispatched:
    x, topk_idx, topk_weights = inputs
    config, device, num_tokens = on.config, on.device, len(topk_idx)
    rows = config.shape(num_tokens if config.num_ranks == 1 else None).max_rows()
    result = Dispatched(
        tokens=StagedTokens.empty(rows, config.hidden, device),
        routing_weights=torch.empty(rows, dtype=torch.float32, device=device),
        rows_per_expert=torch.empty(config.num_local_experts, dtype=torch.int32, device=device),
        homes=torch.empty(rows, dtype=torch.int32, device=device),
        topk_idx=topk_idx,
    )
    operands = Operands()
    on.run(
        lambda backend, rank: backend.dispatch(
            rank=rank,
            x=operands.tokens(x),
            routing=operands.routing(topk_idx, topk_weights, num_tokens),
            tokens=result.tokens.native(),
            routing_weights=result.routing_weights.data_ptr(),
            homes=result.homes.data_ptr(),
            rows_per_expert=result.rows_per_expert.data_ptr(),
            statistics=optional_address(statistics),
            identity_source=identity,
        )
    )
    return result


@awaiting_collectives
def grouped_gemm(
    tokens: StagedTokens | Tokens,
    weights: Pair,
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
    shape = check_packed("weights", weights, None)
    device = weights[0].device
    require_supported("the device of weights", device)
    check_range("the number of experts in weights", shape.experts, 1, _native.MAX_EXPERTS)
    check_features("K of weights", shape.k)
    check_range("N of weights", shape.rows, _native.FEATURE_STEP, 2 * _native.MAX_FEATURES)
    check_tensor("rows_per_expert", rows_per_expert, [torch.int32], (shape.experts,), device)
    num_workers = resolve_num_sms(num_sms, device)
    if isinstance(tokens, StagedTokens):
        tokens.check("tokens", shape.k, device)
    else:
        # Packed weights do not say whether their last K block is half full.
        is_short = check_tokens("tokens", tokens, "K", device).shape[1] == shape.k - _native.FEATURE_STEP
        check_tokens("tokens", tokens, shape.k - is_short * _native.FEATURE_STEP, device)
        tokens = stage_tokens(tokens)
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
        inputs = tokens.codes, tokens.scales, *weights, rows_per_expert, bias, bias_factors
        if any(overlaps(span_of(out), tensor) for tensor in inputs):
            raise overlap_error("out", "an input")
    operands = Operands()
    backend_for(device).gemm(
        tokens=tokens.native(),
        weights=native_weights(weights, shape, operands.bias(bias)),
        grouping=operands.grouping(rows_per_expert, tokens.num_rows),
        out=out.data_ptr(),
        num_workers=num_workers,
        bias_factors=0 if bias_factors is None else operands.address(bias_factors, torch.float32),
    )
    return out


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
) -> StagedTokens:
    """The activation times the routing weight, quantized to FP8. `gate_up` is BF16 [rows, 2 * I], gates first."""
    rows, width = check_tensor("gate_up", gate_up, [torch.bfloat16], ("rows", "2 * I")).shape
    device = gate_up.device
    require_supported("the device of gate_up", device)
    check_rows("gate_up", rows)
    step = 2 * _native.FEATURE_STEP
    check_range("the width of gate_up", width, step, 2 * _native.MAX_FEATURES, step)
    check_tensor("routing_weights", routing_weights, FLOATS, (rows,), device)
    check_tensor("rows_per_expert", rows_per_expert, [torch.int32], ("experts",), device)
    check_range("the length of rows_per_expert", len(rows_per_expert), 0, _native.MAX_EXPERTS)
    function = Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math).native()
    return _activate(gate_up, routing_weights, rows_per_expert, function)


def _activate(
    gate_up: torch.Tensor, routing_weights: torch.Tensor, rows_per_expert: torch.Tensor, activation: _native.Activation
) -> StagedTokens:
    (rows, width), device = gate_up.shape, gate_up.device
    staged = StagedTokens.empty(rows, width // 2, device)
    operands = Operands()
    backend_for(device).swiglu(
        gate_up=operands.address(gate_up),
        routing_weights=operands.words(routing_weights, torch.float32),
        intermediate=width // 2,
        grouping=operands.grouping(rows_per_expert, rows),
        activation=activation,
        out=staged.native(),
    )
    return staged


@awaiting_collectives
def shared_expert(
    x: Tokens,
    l1_weights: Pair,
    l2_weights: Pair,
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
    return _run_one_expert(x, l1_weights, l2_weights, function, num_sms)


def shared_rows_of(
    x: Tokens, weights: LayerWeights, activation: _native.Activation, num_sms: int
) -> torch.Tensor | None:
    if weights.shared_l1 is None or weights.shared_l2 is None:
        return None
    return _run_one_expert(x, weights.shared_l1, weights.shared_l2, activation, num_sms)


def _run_one_expert(
    x: Tokens, l1_weights: Pair, l2_weights: Pair, activation: _native.Activation, num_sms: int | None
) -> torch.Tensor:
    tokens = stage_tokens(x)
    num_rows, device = tokens.num_rows, tokens.codes.device
    counts = torch.full((1,), num_rows, dtype=torch.int32, device=device)
    ones = torch.ones(num_rows + 1, dtype=torch.float32, device=device)[1:]  # A rank with no tokens loads the fill too.
    hidden = _activate(grouped_gemm(tokens, l1_weights, counts, num_sms=num_sms), ones, counts, activation)
    return grouped_gemm(hidden, l2_weights, counts, num_sms=num_sms)


@awaiting_collectives
def combine(
    rows: torch.Tensor,
    dispatched: Dispatched,
    buffer: SymmBuffer,
    *,
    shared_rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sends BF16 [rows, H] home and sums each token's rows, applying no weights. Every rank must call.

    `shared_rows`, from `shared_expert`, is added last.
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
    y = make_output(out, len(topk_idx), buffer)
    if out is not None:
        output = span_of(out)
        if overlaps(output, dispatched.homes) or overlaps(output, dispatched.rows_per_expert):
            raise overlap_error("out", "dispatched")
        rows, topk_idx = spared(output, rows), spared(output, topk_idx)
        shared_rows = None if shared_rows is None else spared(output, shared_rows, may_be_output=True)
    _combine(rows, replace(dispatched, topk_idx=topk_idx), buffer, shared_rows, y)
    return y


def _combine(
    rows: torch.Tensor,
    dispatched: Dispatched,
    on: SymmBuffer | Workspace,
    shared_rows: torch.Tensor | None,
    y: torch.Tensor,
) -> None:
    operands = Operands()
    on.run(
        lambda backend, rank: backend.combine(
            rank=rank,
            rows=operands.address(rows),
            homes=operands.words(dispatched.homes),
            grouping=operands.grouping(dispatched.rows_per_expert, len(rows)),
            routing=operands.routing(dispatched.topk_idx, None, len(y)),
            y=y.data_ptr(),
            shared_rows=0 if shared_rows is None else operands.address(shared_rows),
        )
    )


@awaiting_collectives
def moe(
    x: Tokens,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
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
    shared_l1_weights: Pair | None = None,
    shared_l2_weights: Pair | None = None,
    out: torch.Tensor | None = None,
    tag: int = 0,
) -> torch.Tensor:
    """`megamoe.moe` as five launches, after those of `shared_expert`."""
    # The later steps' arguments are checked first: peers cannot take back a dispatch.
    check_buffer(buffer)
    y = make_output(out, check_inputs(x, topk_idx, topk_weights, buffer), buffer)
    weights = LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights)
    weights.check(buffer)
    check_statistics(cumulative_local_expert_recv_stats, buffer)
    function = Activation(activation, activation_clamp, activation_alpha, activation_beta, fast_math).native()
    identity = Identity(tag).source(buffer)
    own: Inputs = x, topk_idx, topk_weights
    if out is not None:
        own = clear_of("out", out, own, weights, weights.spans(), cumulative_local_expert_recv_stats)
    buffer.run_layer(_UnfusedExperts(weights, function, cumulative_local_expert_recv_stats), own, identity, y)
    return refuse_gradient(y, x, topk_weights, l1_bias, l2_bias)


class _UnfusedExperts(NamedTuple):
    weights: LayerWeights
    activation: _native.Activation
    statistics: torch.Tensor | None

    def run(
        self, on: Workspace, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor, with_shared: bool
    ) -> None:
        weights, activation, statistics = self
        shared_rows = self.run_shared(inputs[0], on.num_sms) if with_shared else None
        received = _dispatch(inputs, on, statistics, identity)
        counts, factors = received.rows_per_expert, received.routing_weights
        gate_up = grouped_gemm(received.tokens, weights.l1, counts, num_sms=on.num_sms, bias=weights.l1_bias)
        hidden = _activate(gate_up, factors, counts, activation)
        del gate_up
        rows = grouped_gemm(hidden, weights.l2, counts, num_sms=on.num_sms, bias=weights.l2_bias, bias_factors=factors)
        _combine(rows, received, on, shared_rows, y)

    def run_shared(self, x: Tokens, num_sms: int) -> torch.Tensor | None:
        return shared_rows_of(x, self.weights, self.activation, num_sms)
