"""Moves a generic layer's shared expert into the fused kernel, where that computes the same.

The model keeps its MLP, and loads it as ever. Any other shared expert stays with vLLM.
"""

import functools
from typing import Any, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearMethodBase

from megamoe._runtime.checks import Packed
from megamoe.formats.packed import layer_shapes
from megamoe.formats.token_type import TokenType
from megamoe.integrations._plugin import UnsupportedError
from megamoe.integrations.vllm import activations
from megamoe.integrations.vllm.encodings import Stored, stored_in_linear
from megamoe.integrations.vllm.generic_layer import Experts, ServedMethod
from megamoe.integrations.vllm.parameters import Projection

# Their forward is down_proj(act_fn(gate_up_proj(x))), and no more. A module's members alone would not show that.
_PLAIN_MLPS = ("DeepseekV2MLP", "DeepseekV4MLP", "Glm4MoeMLP", "Glm5NextMLP", "Step3p5MLP")
# With a selection bias, each of these multiplies the routing weights by its routed_scaling_factor.
_SCALING_ROUTERS = ("GroupedTopKRouter", "FusedTopKBiasRouter", "CPURouter")


class FusedLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Takes the place of a linear layer's method, once that has created the parameters."""

    supports_pre_processed_weights = True

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    def process_weights_after_loading(self, layer: Any) -> None:
        self._projection.pack(layer, f"{layer.prefix}.weight")

    def packed(self, layer: torch.nn.Module) -> Packed:
        return self._projection.packed(layer)

    def create_weights(self, layer: Any, *arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError(f"{layer.prefix} has its weights already")

    def apply(self, layer: Any, *arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError(f"{layer.prefix} runs within megamoe's kernel, and cannot be called alone")


def fusable_weights(mlp: Any, hidden: int, tokens: TokenType) -> tuple[int, Stored]:
    """The MLP's intermediate size, and how it is stored. Raises UnsupportedError if the kernel cannot take it."""
    up, down = mlp.gate_up_proj, mlp.down_proj
    if up.tp_size > 1 or down.tp_size > 1:
        raise UnsupportedError("it is sharded over the tensor-parallel ranks")
    if up.bias is not None or down.bias is not None:
        raise UnsupportedError("it has biases")
    if (up.input_size, up.output_size, down.output_size) != (hidden, 2 * down.input_size, hidden):
        raise UnsupportedError("its input or output is not that of the routed experts")
    if (stored := stored_in_linear(up)) != stored_in_linear(down):
        raise UnsupportedError("its two projections are stored differently")
    if stored.tokens is not tokens:
        raise UnsupportedError("it takes other tokens than the routed experts, so it would be a launch of its own")
    return down.input_size, stored


def _can_fuse(runner: Any, mlp: Any, experts: Experts) -> bool:
    router = runner.router
    can_scale = type(router).__name__ in _SCALING_ROUTERS and router.e_score_correction_bias is not None
    return (
        type(runner) is MoERunner
        and type(mlp).__name__ in _PLAIN_MLPS
        and activations.of_module(mlp.act_fn) == experts.activation
        and experts.num_copies == 1  # Or vLLM's sum over the ranks would count it several times.
        and runner.shared_expert_gate is None
        and runner.routed_input_transform is None
        and runner.routed_output_transform is None
        and (runner.routed_scaling_factor == 1 or can_scale)
    )


def _fuse(runner: Any, mlp: Any, experts: Experts) -> None:
    hidden = runner.moe_config.hidden_dim
    try:
        intermediate, stored = fusable_weights(mlp, hidden, experts.buffers.tokens)
        experts.buffers.make_room_for_shared_expert(intermediate)
    except UnsupportedError:
        return
    experts.shared = mlp.gate_up_proj, mlp.down_proj
    for linear, shape in zip(experts.shared, layer_shapes(1, hidden, intermediate), strict=True):
        projection = Projection(stored, "", shape)
        projection.prepare(linear, get_current_vllm_config())
        linear.quant_method = FusedLinearMethod(projection)

    # The runner would scale the sum, and the factor belongs to the routed part alone.
    if runner.routed_scaling_factor != 1:
        runner.router.routed_scaling_factor *= runner.routed_scaling_factor
        runner.routed_scaling_factor = 1.0
    runner._shared_experts = None
    runner._forward_entry = runner._select_forward()


def install() -> None:
    initialize = MoERunner.__init__

    @functools.wraps(initialize)
    def initialize_and_fuse(runner: Any, *arguments: object, **options: object) -> None:
        initialize(runner, *arguments, **options)
        method = runner.routed_experts.quant_method
        if isinstance(method, ServedMethod) and runner.shared_experts is not None:
            mlp = runner.shared_experts._layer
            if _can_fuse(runner, mlp, method.megamoe):
                _fuse(runner, mlp, method.megamoe)

    MoERunner.__init__ = initialize_and_fuse
