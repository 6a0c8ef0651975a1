"""Argument checks. They read no device memory, and run before anything is launched."""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from megamoe import _native
from megamoe._runtime.memory import explain_no_memory, has_memory

Pair = tuple[torch.Tensor, torch.Tensor]
Tokens = torch.Tensor | Pair
Stored = tuple[torch.Tensor, ...]  # weights as a checkpoint has them: codes, and what scales them
Weights = torch.Tensor | Stored  # the same, where one tensor may stand alone
Packed = torch.Tensor | Pair  # weights as a kernel reads them
Inputs = tuple[Tokens, torch.Tensor, torch.Tensor]  # x, topk_idx and topk_weights

ALIGNMENT_BYTES = 16
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@functools.lru_cache(maxsize=4096)  # This is on the path of every call.
def _fits(sizes: torch.Size, shape: tuple[int | str, ...]) -> bool:
    return len(sizes) == len(shape) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in zip(sizes, shape, strict=True)
    )


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    shape: tuple[int | str, ...],
    device: torch.device | None = None,
    for_kernel: bool = True,
) -> torch.Tensor:
    """A string in `shape` names a dimension that may have any size. What is not `for_kernel` only PyTorch reads."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a torch.Tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to {' or '.join(map(str, dtypes))}")
    sizes, is_compiling = tensor.shape, torch.compiler.is_compiling()
    # The compiler warns of a cache.
    if sizes != shape and not (_fits.__wrapped__ if is_compiling else _fits)(sizes, shape):
        raise ValueError(f"{name} has shape {list(sizes)}; pass a tensor of shape [{', '.join(map(str, shape))}]")
    if device is not None and tensor.device != device:
        check_device(name, tensor, device)
    if not is_compiling and not has_memory(tensor):
        explain_no_memory(name, tensor, for_kernel)
    return tensor


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the call runs on {device}; move it with .to('{device}')")


def is_dense(tensor: torch.Tensor, alignment: int = ALIGNMENT_BYTES) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % alignment == 0


def check_dense(name: str, tensor: torch.Tensor, alignment: int = ALIGNMENT_BYTES) -> None:
    """For tensors that are written, or too large to copy on each call."""
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}; pass a contiguous tensor")
    if tensor.data_ptr() % alignment:
        raise ValueError(f"{name} starts at {tensor.data_ptr():#x}; pass a tensor aligned to {alignment} bytes")


def parts_of(weights: Weights) -> Stored:
    return (weights,) if isinstance(weights, torch.Tensor) else weights


def check_pair(name: str, pair: object, remedy: str) -> Pair:
    if isinstance(pair, (tuple, list)) and len(pair) == 2:
        first, second = pair
        if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
            return first, second
    raise TypeError(f"{name} is a {type(pair).__name__}, not a pair of tensors; {remedy}")


def plain_integer(value: Any) -> Any:
    """An int for whatever stands for one, such as a NumPy integer. Anything else is left for a check to refuse."""
    if type(value) is not int and not isinstance(value, bool) and getattr(value, "dtype", None) is not torch.bool:
        with suppress(TypeError):
            return int(operator.index(value))
    return value


def check_range(name: str, value: object, least: int, most: int, multiple: int = 1) -> int:
    number = plain_integer(value)
    if type(number) is not int or not least <= number <= most or number % multiple:
        kind = "an integer" if multiple == 1 else f"a multiple of {multiple}"
        raise ValueError(f"{name} is {value!r}; use {kind} from {least} to {most}")
    return number


def check_features(name: str, value: object) -> None:
    check_range(name, value, _native.FEATURE_STEP, _native.MAX_FEATURES, _native.FEATURE_STEP)


def k_blocks_in(k: int) -> int:
    return -(-k // _native.BLOCK_K)


def check_rows(name: str, num_rows: int) -> None:
    check_range(f"the number of rows in {name}", num_rows, 0, _native.MAX_ROWS)


def check_tokens(name: str, x: Tokens, width: int | str, device: torch.device | None) -> torch.Tensor:
    """Checks BF16 rows or an (FP8, scales) pair, and returns the values."""
    if isinstance(x, torch.Tensor):
        return check_tensor(name, x, (torch.bfloat16,), ("tokens", width), device)
    values, scales = check_pair(name, x, "pass a BF16 tensor, or the result of megamoe.quantize_fp8")
    check_tensor(f"{name}[0]", values, [torch.float8_e4m3fn], ("tokens", width), device)
    blocks = k_blocks_in(values.shape[1])
    check_tensor(f"{name}[1]", scales, [torch.int32, torch.float32], (values.shape[0], blocks), values.device)
    return values


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use {' or '.join(map(repr, choices))}")
