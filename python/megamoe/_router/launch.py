"""Checks the router's tensors, and runs it."""

from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._router.rule import Rule
from megamoe._runtime.checks import FLOATS, check_features, check_range, check_tensor
from megamoe._runtime.devices import backend_for, require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands

Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # the logits, topk_weights and topk_idx


class RouterTensors(NamedTuple):
    x: torch.Tensor
    gate: torch.Tensor
    gate_bias: torch.Tensor | None
    selection_bias: torch.Tensor | None
    is_padding: torch.Tensor | None

    def check(self, for_kernel: bool = True) -> tuple[int, int, int]:
        """Returns T, H and E."""
        x, gate, gate_bias, selection_bias, is_padding = self
        num_tokens, hidden = check_tensor("x", x, (torch.bfloat16,), ("tokens", "H"), None, for_kernel).shape
        num_experts = check_tensor("gate", gate, FLOATS, ("experts", hidden), x.device, for_kernel).shape[0]
        for name, bias in (("gate_bias", gate_bias), ("selection_bias", selection_bias)):
            if bias is not None:
                check_tensor(name, bias, FLOATS, (num_experts,), x.device, for_kernel)
        if is_padding is not None:
            check_tensor("is_padding", is_padding, (torch.bool,), (num_tokens,), x.device, for_kernel)
        return num_tokens, hidden, num_experts


def empty_outputs(x: torch.Tensor, num_experts: int, topk: int) -> Outputs:
    num_tokens = x.shape[0]
    return (
        x.new_empty((num_tokens, num_experts), dtype=torch.float32),
        x.new_empty((num_tokens, topk), dtype=torch.float32),
        x.new_empty((num_tokens, topk), dtype=torch.int64),
    )


@awaiting_collectives
def run_router(tensors: RouterTensors, rule: Rule) -> Outputs:
    num_tokens, hidden, num_experts = tensors.check()
    x, gate, gate_bias, selection_bias, is_padding = tensors
    require_supported("the device of x", x.device)
    check_range("the number of tokens in x", num_tokens, 0, _native.MAX_SLOTS)
    check_features("H of x", hidden)
    check_range("the number of experts in gate", num_experts, 1, _native.MAX_EXPERTS)
    rule = rule.checked(num_experts)

    gate_is_fp32 = gate.dtype is not torch.bfloat16
    sizes, operands = _native.RouterSizes(num_tokens, hidden, num_experts, gate_is_fp32), Operands()
    logits, weights, ids = empty_outputs(x, num_experts, rule.topk)
    parts = logits if sizes.num_parts == 1 else logits.new_empty((sizes.num_parts, num_tokens, num_experts))
    backend_for(x.device).route(
        sizes,
        rule.native(),
        operands.address(x),
        operands.address(gate, torch.float32 if gate_is_fp32 else None),
        operands.bias(gate_bias),
        operands.bias(selection_bias),
        0 if is_padding is None else operands.words(is_padding),
        parts.data_ptr(),
        logits.data_ptr(),
        ids.data_ptr(),
        weights.data_ptr(),
    )
    return logits, weights, ids
