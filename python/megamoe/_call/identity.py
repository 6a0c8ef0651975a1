"""Which layer a call is for. Ranks compare this in every call: see csrc/core/identity.h."""

import functools
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import Inputs, check_dense, check_range, check_tensor
from megamoe._runtime.devices import backend_for
from megamoe._runtime.operands import Operands
from megamoe._runtime.tags import check_tag
from megamoe.buffer import SymmBuffer
from megamoe.formats.token_type import TokenType


class Identity(NamedTuple):
    """All but the tag are a MegaMoE's."""

    tag: int = 0
    ordinal: int = 0  # among the layers made on the buffer with no tag, from 1
    slots: torch.Tensor | None = None
    placement: torch.Tensor | None = None
    num_logical_experts: int = 0

    def source(self, buffer: SymmBuffer, tokens: TokenType) -> _native.IdentitySource:
        tag, ordinal, slots, placement, num_logical_experts = self
        digest_address = slots_address = 0
        if slots is not None:
            slots_address = _address_of("slots", slots, 2, buffer)
        if placement is not None:
            _address_of("placement", placement, buffer.num_experts, buffer)
            check_range("num_logical_experts", num_logical_experts, 1, buffer.num_experts)
            digest_address = buffer.native().placement_digest
        tag = tag if isinstance(tag, int) else check_tag(tag)
        return _describe(tag, ordinal, ordinal and buffer.num_layers, tokens.id, digest_address, slots_address)

    def place(self, inputs: Inputs, buffer: SymmBuffer) -> Inputs:
        """With physical ids. The kernel reads the placement itself, so nothing that derives from it can be stale."""
        if self.placement is None:
            return inputs
        x, topk_idx, topk_weights = inputs
        operands, physical = Operands(), torch.empty(*topk_idx.shape, dtype=torch.int32, device=buffer.device)
        backend_for(buffer.device).place_experts(
            operands.routing(topk_idx, None, topk_idx.shape[0]),
            buffer.num_topk,
            self.placement.data_ptr(),
            self.num_logical_experts,
            buffer.num_experts,
            buffer.rank,
            physical.data_ptr(),
            buffer.native().placement_digest,
        )
        return x, physical, topk_weights


def _address_of(name: str, words: torch.Tensor, length: int, buffer: SymmBuffer) -> int:
    check_dense(name, check_tensor(name, words, (torch.int64,), (length,), buffer.device), alignment=8)
    return words.data_ptr()


@functools.lru_cache(maxsize=4096, typed=True)  # This is on the path of every call.
def _describe(
    tag: int, ordinal: int, num_layers: int, token_type: int, digest: int, slots: int
) -> _native.IdentitySource:
    ordinals = ordinal % _native.ORDINALS, num_layers % _native.ORDINALS
    return _native.IdentitySource(check_tag(tag), *ordinals, token_type, digest, slots)
