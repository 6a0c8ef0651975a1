"""Checks of a call's arguments against its buffer, shared by the fused and unfused paths."""

import torch

from megamoe._runtime.checks import FLOATS, Inputs, Tokens, check_dense, check_tensor, check_tokens
from megamoe.buffer import SymmBuffer
from megamoe.formats.token_type import TokenType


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


def check_staged_inputs(num_tokens: int, buffer: SymmBuffer) -> Inputs:
    """The buffer's own inputs, which a caller may have replaced where it meant to copy into them."""
    tokens = buffer.token_type
    inputs = (buffer.x, buffer.x_sf) if tokens.has_scales else buffer.x, buffer.topk_idx, buffer.topk_weights
    if buffer.has_own_inputs():
        return inputs
    device, slots = buffer.device, ("capacity", buffer.num_topk)
    scales = tuple(tokens.scale_formats.values()), ("capacity", tokens.k_blocks_in(buffer.hidden))
    for name, tensor, dtypes, shape in (
        ("buffer.x", buffer.x, (tokens.dtype,), ("capacity", buffer.hidden)),
        *([("buffer.x_sf", buffer.x_sf, *scales)] if tokens.has_scales else []),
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


def check_room_for(tokens: TokenType, what: str, buffer: SymmBuffer) -> None:
    if tokens.dtype.itemsize > buffer.token_dtype.itemsize:
        raise ValueError(
            f"{what} {tokens.name.upper()} tokens, but the buffer has token_dtype={buffer.token_dtype}; "
            f"create it on every rank with token_dtype={tokens.dtype}"
        )


def check_shared_gate(gate: torch.Tensor, has_shared_expert: bool, num_tokens: int, device: torch.device) -> None:
    is_column = isinstance(gate, torch.Tensor) and gate.dim() == 2
    check_tensor("shared_gate", gate, FLOATS, (num_tokens, 1) if is_column else (num_tokens,), device)
    if not has_shared_expert:
        raise ValueError("shared_gate is given, but there is no shared expert to scale; pass one, or leave it out")
