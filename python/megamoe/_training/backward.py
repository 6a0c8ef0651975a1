"""The backward pass of one call of the layer."""

from typing import Any, NamedTuple

import torch

from megamoe import _native
from megamoe._call.activation import Activation
from megamoe._call.checks import check_buffer, check_inputs
from megamoe._call.exchange import Dispatched, combine_on, dispatch_on
from megamoe._call.identity import Identity
from megamoe._call.layer_weights import LayerWeights
from megamoe._native import FEATURE_STEP, MAX_SLOTS
from megamoe._runtime.checks import check_tensor
from megamoe._training.experts import ExpertGradients, ExpertWeights
from megamoe._training.rows import ExpertRows, OrderedRows
from megamoe.buffer import SymmBuffer
from megamoe.formats.table import token_type_of
from megamoe.staged import stage_tokens
from megamoe.transports.protocol import BackwardBatch, SharedRows, TokenGradients
from megamoe.transports.workspace import Workspace

_TOKENS = token_type_of(torch.bfloat16)


def run_backward(
    batch: BackwardBatch,
    weights: LayerWeights,
    wanted: set[str],
    buffer: SymmBuffer,
    activation: Activation,
    identity: Identity,
) -> dict[str, torch.Tensor]:
    """The gradients of x, topk_weights and the `wanted` weights. Peers are served alike whatever is wanted."""
    check_buffer(buffer)
    check_inputs(batch.x, batch.topk_idx, batch.topk_weights, buffer)
    check_tensor("the gradient of y", batch.y_gradient, [torch.bfloat16], tuple(batch.x.shape), buffer.device)
    function = activation.native()
    weights.check(buffer, function.is_gated).check_call(batch.x, weights.shared_gate, len(batch.x), buffer)

    names = wanted.intersection(ExpertWeights._fields)
    routed = ExpertGradients(_as_experts(weights.l1, weights.l2, weights.l1_bias, weights.l2_bias), names, function)
    _, physical_ids, _ = identity.place((batch.x, batch.topk_idx, batch.topk_weights), buffer)
    source = identity.source(buffer, _TOKENS)
    gradients = buffer.run_backward(_Routed(routed), batch._replace(topk_idx=physical_ids), source)._asdict()
    gradients |= {name: routed.result(name) for name in names}
    if weights.shared_l1 is not None:
        shared = _run_shared(batch, weights, wanted, function, buffer.num_sms)
        gradients |= shared | {"x": gradients["x"] + shared["x"]}
    return gradients


def _as_experts(l1: Any, l2: Any, *biases: torch.Tensor | None) -> ExpertWeights:
    """A single expert may have left out the first dimension."""
    return ExpertWeights(l1.view(-1, *l1.shape[-2:]), l2.view(-1, *l2.shape[-2:]), *biases)


class _Routed(NamedTuple):
    experts: ExpertGradients

    def run(
        self, on: Workspace, batch: BackwardBatch, identity: _native.IdentitySource, is_whole: bool
    ) -> TokenGradients:
        routing = batch.topk_idx, batch.topk_weights
        x, of_y = (dispatch_on((rows, *routing), _TOKENS, on, None, identity) for rows in (batch.x, batch.y_gradient))
        rows = ExpertRows(torch.minimum(x.rows_per_expert, of_y.rows_per_expert), len(x.homes))
        ordered_x, ordered_of_y = (rows.order(each.tokens, each.homes) for each in (x, of_y))
        of_x, of_weights = self.experts.run(rows, ordered_x, x.routing_weights, ordered_of_y, on.num_sms, is_whole)
        ordered = Dispatched(x.tokens, x.routing_weights, rows.counts, x.homes[ordered_x.places], batch.topk_idx)
        return TokenGradients(_sum_at_home(of_x, ordered, on), _bring_home(of_weights, ordered, on))


def _sum_at_home(rows: torch.Tensor, dispatched: Dispatched, on: Workspace) -> torch.Tensor:
    sums = rows.new_empty((len(dispatched.topk_idx), rows.shape[1]))
    combine_on(rows, dispatched, on, SharedRows(), sums)
    return sums


def _bring_home(values: torch.Tensor, dispatched: Dispatched, on: Workspace) -> torch.Tensor:
    """An FP32 number for each slot. It travels as two BF16 parts, in columns that the other slots leave zero."""
    topk, high = on.config.num_topk, values.bfloat16()
    parts = torch.stack([high, (values - high).bfloat16()], 1)
    choices = (dispatched.homes % MAX_SLOTS % topk).long()
    rows = high.new_zeros((len(values), FEATURE_STEP // 2, 2))
    rows.scatter_(1, choices[:, None, None].expand(-1, 1, 2), parts[:, None])
    sums = _sum_at_home(rows.flatten(1), dispatched, on.narrowed(hidden=FEATURE_STEP))
    return sums.view(len(sums), FEATURE_STEP // 2, 2)[:, :topk].sum(2, dtype=torch.float32)


def _run_shared(
    batch: BackwardBatch, weights: LayerWeights, wanted: set[str], activation: _native.Activation, num_sms: int
) -> dict[str, torch.Tensor]:
    """One expert that takes this rank's own tokens, with their gates for routing weights."""
    names = {name for name in ("l1", "l2") if f"shared_{name}" in wanted}
    count, gate = len(batch.x), weights.shared_gate
    expert = ExpertGradients(_as_experts(weights.shared_l1, weights.shared_l2), names, activation)
    rows = ExpertRows(batch.x.new_full((1,), count, dtype=torch.int32), count)
    x, of_y = (OrderedRows(stage_tokens(each, token_dtype=_TOKENS.dtype), rows.in_order) for each in batch[:2])
    factors = batch.x.new_ones(count, dtype=torch.float32) if gate is None else gate.flatten().float().contiguous()
    of_x, of_gate = expert.run(rows, x, factors, of_y, num_sms, is_whole=True)
    return {"x": of_x, "shared_gate": of_gate} | {f"shared_{name}": expert.result(name) for name in names}
