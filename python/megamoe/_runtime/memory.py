"""Whether a tensor has memory that a kernel can address, and whether two tensors share any."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

from megamoe._runtime.tracing import refuse_recording

P = ParamSpec("P")
T = TypeVar("T")


class _PendingError(TypeError):
    """An argument is the result of a collective that nothing has waited for."""


def has_memory(tensor: torch.Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        if not storage.data_ptr():
            return not tensor.numel()
    except RuntimeError:  # It is sparse, or stands for other tensors.
        return False
    if storage.nbytes() == tensor.nbytes:
        return True
    if tensor.is_contiguous():
        return storage.nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes or not tensor.numel()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return storage.nbytes() >= (tensor.storage_offset() + last + 1) * tensor.itemsize


def explain_no_memory(name: str, tensor: torch.Tensor, for_kernel: bool = True) -> None:
    """Raises for a tensor that failed `has_memory`, unless only PyTorch will read it and can."""
    if tensor.is_meta:
        return  # The check of its device has the better message.
    if _owns_storage(tensor):
        raise TypeError(
            f"{name} has shape {list(tensor.shape)} but a storage of {tensor.untyped_storage().nbytes()} bytes, "
            "so its memory was freed; bring it back before the call"
        )
    if not for_kernel:
        return
    refuse_recording()
    if isinstance(tensor, AsyncCollectiveTensor):
        raise _PendingError(f"{name} is the result of a collective that is still pending; pass {name}.wait()")
    kind = type(tensor).__name__ if tensor.layout == torch.strided else f"{tensor.layout} tensor"
    raise TypeError(
        f"{name} is a {kind} with no dense memory of its own; pass a plain tensor, such as to_local() or "
        "to_dense() gives, and call from outside torch.func's transforms"
    )


def _owns_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def awaiting_collectives(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that checks its tensors before it does anything else. Looking for them first would cost more."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except _PendingError:
            arguments, options = tree_map_only(AsyncCollectiveTensor, AsyncCollectiveTensor.wait, (arguments, options))
        return function(*arguments, **options)

    return call


Span = tuple[int, int]  # a first address, and the one past the last


def span_of(tensor: torch.Tensor) -> Span:
    start = tensor.data_ptr()
    return start, start + tensor.nbytes


def overlaps(output: Span, tensor: torch.Tensor | None) -> bool:
    """Never for a strided tensor, which is copied before the call anyway."""
    if tensor is None:
        return False
    start = tensor.data_ptr()
    return start < output[1] and start + tensor.nbytes > output[0] and tensor.is_contiguous()


def spared(output: Span, tensor: torch.Tensor, may_be_output: bool = False) -> torch.Tensor:
    """The tensor, or a copy if the call would write over it. Rows that are read before their own result may be."""
    start = tensor.data_ptr()
    if start >= output[1] or start + tensor.nbytes <= output[0] or (may_be_output and start == output[0]):
        return tensor
    return tensor.clone()


def overlap_error(name: str, what: str) -> ValueError:
    return ValueError(f"{name} overlaps {what}, which the call would destroy; give it other memory")
