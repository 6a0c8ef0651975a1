"""The two entry points of the fused kernel."""

import torch

from megamoe import _native
from megamoe._checks import Pair, Tokens, check_choice
from megamoe._layer_checks import (
    check_buffer,
    check_capacity,
    check_inputs,
    check_layer_weights,
    check_output,
    check_staged_inputs,
    check_statistics,
    make_output,
)
from megamoe._operands import Operands, make_activation, optional_address
from megamoe.buffer import SymmBuffer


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
    fast_math: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Runs the layer on this rank's tokens, and returns BF16 [tokens, H].

    Every rank of the buffer must call, also with no tokens. `x` is BF16 [tokens, H] or the result of
    `quantize_fp8`. An id outside [0, num_experts) marks an unused slot.
    """
    check_buffer(buffer)
    y = make_output(out, check_inputs(x, topk_idx, topk_weights, buffer), buffer)
    statistics = cumulative_local_expert_recv_stats
    _launch(
        y,
        (x, topk_idx, topk_weights),
        (l1_weights, l2_weights),
        buffer,
        statistics,
        make_activation(activation, activation_clamp, fast_math),
    )
    return y


def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    buffer: SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: tuple[int, int, int] = (1, 1, 32),
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    fast_math: bool = True,
) -> None:
    """Runs the layer on the first len(y) rows of the buffer's x, x_sf, topk_idx and topk_weights, into y."""
    check_buffer(buffer)
    check_output("y", y, "tokens", buffer)
    check_capacity("y", y.shape[0], buffer)
    check_choice("recipe", tuple(recipe) if isinstance(recipe, list) else recipe, [(1, 1, 32)])
    inputs = check_staged_inputs(y.shape[0], buffer)
    statistics = cumulative_local_expert_recv_stats
    _launch(
        y,
        inputs,
        (l1_weights, l2_weights),
        buffer,
        statistics,
        make_activation(activation, activation_clamp, fast_math),
    )


def _launch(
    y: torch.Tensor,
    inputs: tuple[Tokens, torch.Tensor, torch.Tensor],
    weights: tuple[Pair, Pair],
    buffer: SymmBuffer,
    statistics: torch.Tensor | None,
    activation: _native.Activation,
) -> None:
    up, down = check_layer_weights(*weights, buffer)
    check_statistics(statistics, buffer)
    x, topk_idx, topk_weights = inputs
    operands = Operands()
    tokens, routing = operands.tokens(x), operands.routing(topk_idx, topk_weights, y.shape[0])
    outputs = y.data_ptr(), optional_address(statistics)
    buffer.run(
        lambda backend, rank: backend.fused(rank, tokens, routing, up, down, activation, *outputs, buffer.timeline)
    )
