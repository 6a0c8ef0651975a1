"""The memory that one rank's kernels run on."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from megamoe import _native, failures
from megamoe._runtime import waiting
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import backend_for, synchronize
from megamoe.formats.token_type import TokenType
from megamoe.transports.config import BufferConfig

DESTROYED = "buffer has been destroyed; create another with get_symm_buffer_for_mega_moe"
NO_IDENTITY = _native.IdentitySource(tag=0, ordinal=0, num_layers=0, token_type=0, placement_digest=0, slots=0)
NO_ROUTING = _native.Routing(0, False, 0, 0)
NO_TIMELINE = _native.Timeline(0, 0)

NativeCall = Callable[[_native.Backend, _native.Rank], None]


@dataclass
class SymmetricMemory:
    local: torch.Tensor
    addresses: list[int]  # of each rank's copy, in this process; 0 if it could not be mapped
    owner: object = None  # keeps the peers' copies mapped
    pes: list[int] | None = None  # each rank's, if it is NVSHMEM's
    all_map_all: bool = False  # whether NVSHMEM maps every copy on every rank


class InputViews(NamedTuple):
    """Where `fp8_fp4_mega_moe` reads its inputs, and the memory that they lie in."""

    buffer: torch.Tensor
    x: torch.Tensor
    x_sf: torch.Tensor | None
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    @staticmethod
    def of(config: BufferConfig, memory: torch.Tensor, tokens: TokenType, left_out: int = 0) -> "InputViews":
        """`memory` is the symmetric bytes, from `left_out` on."""

        def view(offset: int, dtype: torch.dtype, columns: int) -> torch.Tensor:
            num_bytes = config.num_max_tokens_per_rank * columns * dtype.itemsize
            return memory[offset - left_out :][:num_bytes].view(dtype).view(-1, columns)

        layout, scale_dtype = config.layout(), tokens.scale_formats.get(config.x_sf_format)
        return InputViews(
            buffer=memory,
            x=view(layout.x, tokens.dtype, config.hidden),
            x_sf=view(layout.x_sf, scale_dtype, tokens.k_blocks_in(config.hidden)) if scale_dtype else None,
            topk_idx=view(layout.topk_idx, torch.int64, config.num_topk),
            topk_weights=view(layout.topk_weights, torch.float32, config.num_topk),
        )

    def first(self, num_tokens: int) -> Inputs:
        x = self.x[:num_tokens] if self.x_sf is None else (self.x[:num_tokens], self.x_sf[:num_tokens])
        return x, self.topk_idx[:num_tokens], self.topk_weights[:num_tokens]


class Workspace:
    """A rank's symmetric memory, its scratch, and the addresses of the ranks that its kernels reach."""

    relay_sms = 0  # that a call takes beside `num_sms`

    def __init__(
        self, config: BufferConfig, rank: int, memory: SymmetricMemory, timeout_s: float, num_sms: int
    ) -> None:
        self.config, self.rank, self.timeout_s, self.num_sms = config, rank, timeout_s, num_sms
        self.symmetric, self.device = memory.local, memory.local.device
        self.timeline = NO_TIMELINE  # except within record_timeline.
        layout = config.layout()
        self.num_bytes = layout.symmetric_bytes + layout.scratch_bytes
        self.scratch = torch.zeros(layout.scratch_bytes, dtype=torch.uint8, device=self.device)
        on_gpu = self.device.type == "cuda"
        status = torch.zeros(_native.STATUS_BYTES, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        self._rank: _native.Rank | None = _native.Rank(
            shape=config.shape(),
            layout=layout,
            index=rank,
            num_workers=num_sms,
            has_relay=self.relay_sms > 0,
            timeout_ns=int(timeout_s * 1e9),
            status=status.data_ptr(),
            scratch=self.scratch.data_ptr(),
            symmetric=memory.addresses,
            owner=(memory, self.scratch, status),
        )
        # Every token's one slot, for a shared expert that needs a launch of its own.
        self.only_expert = torch.zeros(config.num_max_tokens_per_rank, dtype=torch.int32, device=self.device)
        self.unit_weights = torch.ones(config.num_max_tokens_per_rank, dtype=torch.float32, device=self.device)
        self._blocks_on_peers = not on_gpu and config.num_ranks > 1
        self._takes_turns = False
        self._finalizer = weakref.finalize(self, waiting.release_after_calls, [self._rank].clear, self.device)
        waiting.live_ranks.add(self._rank)
        backend_for(self.device)  # Loads the kernels now, while no peer is waiting.
        synchronize(self.device)

    @property
    def is_closed(self) -> bool:
        return self._rank is None

    def native(self, rank_in_messages: int | None = None) -> _native.Rank:
        """The handle for a call. Raises if it is closed, or a call is known to have failed."""
        if self._rank is None:
            raise RuntimeError(DESTROYED)
        if failure := self._rank.failure():
            raise failures.explain(
                self.rank if rank_in_messages is None else rank_in_messages, self.timeout_s, *failure
            )
        return self._rank

    def run(self, call: NativeCall, routing: _native.Routing = NO_ROUTING) -> None:
        """Makes one call that involves the peers. A GPU only queues it, and the CPU runs it to its end.

        `routing` is that of the tokens which the call sends, for a relay to choose among them.
        """
        backend, rank = backend_for(self.device), self.native()
        if self._takes_turns:
            backend.take_turn()
        if self._blocks_on_peers:
            waiting.interruptibly(lambda: call(backend, rank))
        else:
            call(backend, rank)

    run_alone = run  # For a call in which no peer takes part.

    def narrowed(self, max_tokens: int | None = None, hidden: int | None = None) -> "Workspace":
        """The same memory, for a dispatch of fewer tokens or a combine of shorter rows. Every rank must use one."""
        tokens, hidden = max_tokens or self.config.num_max_tokens_per_rank, hidden or self.config.hidden
        view = copy.copy(self)
        view.config = replace(self.config, num_max_tokens_per_rank=tokens, hidden=hidden)
        view._rank = self.native().narrowed(tokens, hidden)
        return view

    def count_bytes_sent(self) -> int:
        raise ValueError("the buffer has no relay, which alone counts bytes; use transport='nvshmem' on several nodes")

    def share_gpu(self, most_sms: int, takes_turns: bool) -> None:
        if self._rank is not None:
            self._rank.num_workers, self._takes_turns = max(min(self.num_sms, most_sms), 1), takes_turns

    def close(self) -> None:
        self._finalizer.detach()
        self._rank = None
        del self.symmetric, self.scratch, self.only_expert, self.unit_weights
