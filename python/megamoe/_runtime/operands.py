"""Turns checked tensors into the addresses that the native module takes."""

import functools

import torch

from megamoe import _native
from megamoe._runtime.checks import ALIGNMENT_BYTES, Tokens

# Making a native object takes longer than finding it, and the allocator hands out the same addresses again.
_routing = functools.lru_cache(maxsize=1024)(_native.Routing)


@functools.lru_cache(maxsize=1024)
def _token_rows(values: int, k: int, scales: int = 0, scale_dtype: torch.dtype | None = None) -> _native.TokenRows:
    formats = _native.TokenFormat
    kind = {None: formats.BF16, torch.float32: formats.FP8_FP32}.get(scale_dtype, formats.FP8_UE8M0)
    return _native.TokenRows(values, scales, kind, k)


class Operands:
    """Copies strided or misaligned inputs, and keeps the copies alive for as long as it lives."""

    def __init__(self) -> None:
        self._copies: list[torch.Tensor] = []

    def address(self, tensor: torch.Tensor, dtype: torch.dtype | None = None, alignment: int = ALIGNMENT_BYTES) -> int:
        address = tensor.data_ptr()
        if address % alignment == 0 and tensor.is_contiguous() and (dtype is None or tensor.dtype is dtype):
            return address
        self._copies.append(tensor.detach().to(dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format))
        return self._copies[-1].data_ptr()

    def words(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> int:
        """For tensors that the kernels read an element at a time, which need no more alignment than they have."""
        return self.address(tensor, dtype, 1)

    def bias(self, bias: torch.Tensor | None) -> tuple[int, bool]:
        """Its address, and whether it is BF16 and not FP32."""
        if bias is None:
            return 0, False
        is_bf16 = bias.dtype == torch.bfloat16
        return self.address(bias, None if is_bf16 else torch.float32), is_bf16

    def tokens(self, x: Tokens) -> _native.TokenRows:
        if isinstance(x, torch.Tensor):
            return _token_rows(self.address(x), x.shape[1])
        values, scales = x
        return _token_rows(self.address(values), values.shape[1], self.words(scales), scales.dtype)

    def routing(self, topk_idx: torch.Tensor, topk_weights: torch.Tensor | None, num_tokens: int) -> _native.Routing:
        weights = 0 if topk_weights is None else self.address(topk_weights, torch.float32, 1)
        return _routing(self.address(topk_idx, None, 1), topk_idx.dtype is torch.int64, weights, num_tokens)

    def grouping(self, rows_per_expert: torch.Tensor, max_rows: int) -> _native.Grouping:
        return _native.Grouping(self.words(rows_per_expert), len(rows_per_expert), max_rows)


def optional_address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
