"""The backward pass of one rank's experts, on the rows that have reached them.

With w a row's routing weight, the forward pass is z = x W1' + b1, h = w activation(z) and y = h W2' + w b2.
It keeps none of these, so z and h are made again here.
"""

from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._native import FEATURE_STEP
from megamoe._runtime.devices import backend_for
from megamoe._runtime.operands import Operands
from megamoe._training.rows import ExpertRows, OrderedRows
from megamoe.formats.packed import describe_packed, native_weights
from megamoe.formats.packing import Packing
from megamoe.staged import StagedTokens, stage_tokens

_BF16, _TRANSPOSED = torch.bfloat16, Packing("transposed_bf16")


class ExpertWeights(NamedTuple):
    """BF16 [experts, N, K], and floating [experts, N]."""

    l1: torch.Tensor
    l2: torch.Tensor
    l1_bias: torch.Tensor | None = None
    l2_bias: torch.Tensor | None = None


class ExpertGradients:
    def __init__(self, weights: ExpertWeights, wanted: set[str], activation: _native.Activation) -> None:
        """`wanted` names the weights that need a gradient."""
        self._weights, self._wanted, self._activation = weights, wanted, activation
        self._device, self._sums = weights.l1.device, dict[str, torch.Tensor]()

    def result(self, name: str) -> torch.Tensor:
        """The gradient of one of the wanted weights, over all rows so far."""
        total = self._sums[name]
        return total[..., int(name == "l2_bias")] if name.endswith("bias") else total

    def run(
        self,
        experts: ExpertRows,
        x: OrderedRows,
        routing_weights: torch.Tensor,
        of_y: OrderedRows,
        num_sms: int,
        is_whole: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the gradients of each row's x and w, in order. `routing_weights` lie as x does."""
        of_z, h, of_w = self._through_activation(experts, x, routing_weights, of_y, num_sms)
        products = {"l1": (of_z, x), "l2": (of_y, h)}
        if self._wanted & {"l1_bias", "l2_bias"}:  # A bias is a weight whose input is 1, or w.
            factors = routing_weights.new_ones((experts.max_rows, FEATURE_STEP), dtype=_BF16)
            factors[:, 1] = routing_weights
            staged = OrderedRows(stage_tokens(factors, token_dtype=_BF16), x.places)
            products |= {"l1_bias": (of_z, staged), "l2_bias": (of_y, staged)}
        for name in sorted(self._wanted):
            self._add_weight_gradient(name, experts, *products[name], num_sms, is_whole)
        del products, h

        if (bias := self._weights.l2_bias) is not None:
            as_weights = bias.to(_BF16)[:, None].repeat(1, FEATURE_STEP, 1)
            of_w += _multiply(of_y.staged, as_weights, experts, num_sms)[of_y.places, 0]
        return _multiply(of_z.staged, self._weights.l1, experts, num_sms, transposed=True), of_w

    def _through_activation(
        self, experts: ExpertRows, x: OrderedRows, routing_weights: torch.Tensor, of_y: OrderedRows, num_sms: int
    ) -> tuple[OrderedRows, OrderedRows, torch.Tensor]:
        l1, l2, l1_bias, _ = self._weights
        z = _multiply(x.staged, l1, experts, num_sms, l1_bias)
        of_h = _multiply(of_y.staged, l2, experts, num_sms, transposed=True)
        of_z, h = (StagedTokens.empty(len(each), each.shape[1], self._device, _BF16) for each in (z, of_h))
        of_w, operands = torch.empty_like(routing_weights), Operands()
        backend_for(self._device).activation_gradient(
            experts=experts.native(),
            expert_of_row=experts.expert_of_row.data_ptr(),
            activation=self._activation,
            intermediate=of_h.shape[1],
            gate_up=z.data_ptr(),
            tokens=x.native(),
            weights=l1.data_ptr(),
            bias=operands.bias(l1_bias),
            routing_weights=operands.words(routing_weights),
            hidden_gradient=of_h.data_ptr(),
            hidden_gradient_places=of_y.places.data_ptr(),
            hidden=h.native(),
            gate_up_gradient=of_z.native(),
            routing_gradient=of_w.data_ptr(),
        )
        return OrderedRows(of_z, experts.in_order), OrderedRows(h, experts.in_order), of_w

    def _add_weight_gradient(
        self, name: str, experts: ExpertRows, outputs: OrderedRows, inputs: OrderedRows, num_sms: int, is_whole: bool
    ) -> None:
        accumulates = not is_whole or name.endswith("bias")  # A bias may be FP32.
        if name not in self._sums:
            shape = len(experts.counts), outputs.staged.k or 0, inputs.staged.k or 0
            make = torch.zeros if accumulates else torch.empty
            self._sums[name] = make(shape, dtype=torch.float32 if accumulates else _BF16, device=self._device)
        backend_for(self._device).weight_gradient(
            experts.native(), outputs.native(), inputs.native(), self._sums[name].data_ptr(), accumulates, num_sms
        )


def _multiply(
    rows: StagedTokens,
    weights: torch.Tensor,
    experts: ExpertRows,
    num_sms: int,
    bias: torch.Tensor | None = None,
    transposed: bool = False,
) -> torch.Tensor:
    """As `unfused.grouped_gemm`, whose limit on K this may exceed. `transposed` weights are [experts, K, N]."""
    shape, packing = describe_packed("weights", weights)
    if transposed:
        shape, packing = shape._replace(rows=shape.k, k=shape.rows), _TRANSPOSED
    out, operands = weights.new_empty((rows.num_rows, shape.rows)), Operands()
    backend_for(out.device).gemm(
        tokens=rows.native(),
        weights=native_weights(weights, shape, packing, operands.bias(bias)),
        grouping=operands.grouping(experts.counts, rows.num_rows),
        out=out.data_ptr(),
        num_workers=num_sms,
        bias_factors=0,
    )
    return out
