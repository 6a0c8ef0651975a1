"""The buffers that an engine's layers share: one for each set of sizes and each micro-batch."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_ep_group
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

import megamoe
from megamoe._runtime.checks import check_choice
from megamoe.formats.table import DEFAULT_TOKENS
from megamoe.formats.token_type import TokenType
from megamoe.integrations._plugin import VLLM as settings
from megamoe.integrations._plugin import as_unsupported
from megamoe.transports.config import BufferConfig

TRANSPORT = "MEGAMOE_VLLM_TRANSPORT"

# The layers own them, so that they end with the model.
_shared: weakref.WeakValueDictionary[tuple[object, ...], megamoe.SymmBuffer] = weakref.WeakValueDictionary()


def wanted_transport() -> str:
    transport = os.environ.get(TRANSPORT) or "symmetric"
    check_choice(TRANSPORT, transport, ("symmetric", "nvshmem", "collective"))
    return transport


@dataclass(frozen=True)
class Sizes:
    num_experts: int
    capacity: int
    topk: int
    hidden: int
    intermediate: int

    def as_arguments(self) -> tuple[int, int, int, int, int]:
        return self.num_experts, self.capacity, self.topk, self.hidden, self.intermediate


class LayerBuffers:
    """They are made in a layer's first call. vLLM makes that one on every rank as it measures memory, so before
    it captures a graph, and outside the pool that sleep mode releases.
    """

    def __init__(
        self, config: Any, group: dist.ProcessGroup | None, sizes: Sizes, tokens: TokenType = DEFAULT_TOKENS
    ) -> None:
        self.tokens = tokens
        self._group, self._sizes, self._num_shared_experts = group, sizes, 1
        self._num_micro_batches = max(config.parallel_config.num_ubatches, 1)
        self._buffers: list[megamoe.SymmBuffer] = []
        self._transport = "symmetric" if group is None else wanted_transport()
        self._most_captured = config.compilation_config.max_cudagraph_capture_size or None
        if self._transport == "collective":
            self._group = get_ep_group().device_group  # Only NCCL can be captured.
        self._validate(1)

    def make_room_for_shared_expert(self, intermediate: int) -> None:
        num_shared_experts = -(-intermediate // self._sizes.intermediate)
        self._validate(num_shared_experts)
        self._num_shared_experts = num_shared_experts

    def _validate(self, num_shared_experts: int) -> None:
        num_ranks = 1 if self._group is None else self._group.size()
        with as_unsupported():
            BufferConfig(num_ranks, *self._sizes.as_arguments(), "ue8m0", None, num_shared_experts).validate()

    def current(self, device: torch.device) -> megamoe.SymmBuffer:
        if not self._buffers:
            self._buffers = [self._find_or_create(device, index) for index in range(self._num_micro_batches)]
        buffer: megamoe.SymmBuffer = self._buffers[dbo_current_ubatch_id()]
        return buffer

    def _find_or_create(self, device: torch.device, micro_batch: int) -> megamoe.SymmBuffer:
        key = (
            self._group,
            device,
            self._sizes,
            self._num_shared_experts,
            self.tokens.dtype,
            self._transport,
            micro_batch,
        )
        if (buffer := _shared.get(key)) is None:
            _shared[key] = buffer = megamoe.get_symm_buffer_for_mega_moe(
                self._group,
                *self._sizes.as_arguments(),
                device,
                settings.timeout_s(),
                num_shared_experts=self._num_shared_experts,
                transport=self._transport,
                decode_tokens=self._most_captured if self._transport == "collective" else None,
                token_dtype=self.tokens.dtype,
            )
        return buffer


def live_buffers() -> list[megamoe.SymmBuffer]:
    return list(_shared.values())


def raise_if_failed() -> None:
    """Of the calls that the device has run so far. It reads host memory, and does not wait."""
    try:
        for buffer in live_buffers():
            buffer.native()
    except megamoe.CallFailedError as error:
        raise megamoe.CallFailedError(settings.with_remedy(error)) from None
