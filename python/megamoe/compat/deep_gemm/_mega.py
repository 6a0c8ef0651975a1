"""Mega MoE's functions and buffer, with the names and keywords that DeepGEMM's callers use."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import megamoe
from megamoe._call.activation import ACTIVATIONS, Activation
from megamoe._call.checks import check_buffer
from megamoe._runtime.checks import Packed, Pair
from megamoe._runtime.devices import DeviceLike
from megamoe.compat._options import require, require_neutral
from megamoe.transports.config import DEFAULT_TIMEOUT_S, BufferConfig


def get_symm_buffer_for_mega_moe(
    group: dist.ProcessGroup | None,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    *,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
    num_shared_experts: int = 0,
    x_sf_format: str = "ue8m0",
    device: DeviceLike = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    num_sms: int | None = None,
    transport: str = "auto",
    **options: object,
) -> megamoe.SymmBuffer:
    """A caller that writes FP32 scales into `x_sf`, as engines do on Hopper, must pass `x_sf_format="fp32"`."""
    require_neutral("get_symm_buffer_for_mega_moe", options, base=None)
    require("use_fp8_dispatch", use_fp8_dispatch, None, True)
    require("mma_type", mma_type, "fp8xfp4", "fp8xfp8")
    require("activation", activation, *ACTIVATIONS)
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return megamoe.get_symm_buffer_for_mega_moe(
        group,
        *sizes,
        device,
        timeout_s,
        num_sms,
        x_sf_format=x_sf_format,
        num_shared_experts=num_shared_experts,
        transport=transport,
    )


class _StandsForBuffer(type):
    """Makes a name that is called as DeepGEMM's class is, while its instances are megamoe's own."""

    def __call__(cls, *arguments: Any, **options: Any) -> megamoe.SymmBuffer:
        if "config" in options or (arguments and isinstance(arguments[0], BufferConfig)):
            made: megamoe.SymmBuffer = super().__call__(*arguments, **options)
            return made
        positions = "num_shared_experts", "mma_type", "activation", "base"
        if len(arguments) > 6 + len(positions):
            raise TypeError(f"SymmBuffer got {len(arguments)} positional arguments; pass the later ones by name")
        named = dict(zip(positions, arguments[6:], strict=False))
        create: Callable[..., megamoe.SymmBuffer] = get_symm_buffer_for_mega_moe
        return create(*arguments[:6], **named, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, megamoe.SymmBuffer)


class SymmBuffer(megamoe.SymmBuffer, metaclass=_StandsForBuffer):
    """`SymmBuffer(group, ...)` is `get_symm_buffer_for_mega_moe(group, ...)`."""


def transform_weights_for_mega_moe(
    l1_weights: Pair, l2_weights: Pair, activation: str = "swiglu", arch_major: int | None = None
) -> tuple[Packed, Packed]:
    require("activation", activation, *ACTIVATIONS)
    require("arch_major", arch_major, None, 9)
    return megamoe.transform_weights_for_mega_moe(l1_weights, l2_weights, gated=Activation(activation).is_gated)


def fp8_fp4_mega_moe(
    y: torch.Tensor,
    l1_weights: Pair,
    l2_weights: Pair,
    sym_buffer: megamoe.SymmBuffer,
    *,
    cumulative_local_expert_recv_stats: torch.Tensor | None = None,
    recipe: tuple[int, int, int] | None = None,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    fast_math: bool = True,
    shared_l1_weights: Pair | None = None,
    shared_l2_weights: Pair | None = None,
    num_tokens_for_block_m: int | None = None,
    global_num_tokens: int | None = None,
    tag: int = 0,
    **options: object,
) -> None:
    """The two counts of tokens are tile hints, which change nothing: tiles follow each expert's count."""
    require_neutral("fp8_fp4_mega_moe", options)
    require("recipe", recipe, None, (1, 1, 32), (1, 1, 128), (1, 128, 128), (128, 128, 128))
    check_buffer(sym_buffer)
    if recipe is not None and recipe[2] == 128 and sym_buffer.x_sf_format != "fp32":
        raise ValueError(
            f"recipe is {recipe}, which means FP32 token scales, but sym_buffer holds packed UE8M0 ones; "
            'create it with x_sf_format="fp32"'
        )
    megamoe.fp8_fp4_mega_moe(
        y,
        l1_weights,
        l2_weights,
        sym_buffer,
        cumulative_local_expert_recv_stats=cumulative_local_expert_recv_stats,
        activation=activation,
        activation_clamp=activation_clamp,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        fast_math=fast_math,
        shared_l1_weights=shared_l1_weights,
        shared_l2_weights=shared_l2_weights,
        tag=tag,
    )
