"""DeepEP's dispatch and combine, in the form that expands each token to a row for each of its experts."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from megamoe import unfused
from megamoe._native import BLOCK_K, MAX_SLOTS, MAX_TOPK, ROW_ALIGNMENT
from megamoe._runtime.checks import Pair, check_features, check_pair, check_range, check_tensor, plain_integer
from megamoe.buffer import SymmBuffer, get_symm_buffer_for_mega_moe
from megamoe.compat._options import require, require_neutral
from megamoe.compat._rows import aligned, as_fp8_pair, check_alignment, column_major, first_rows
from megamoe.staged import StagedTokens, word_positions
from megamoe.transports.config import DEFAULT_TIMEOUT_S

__all__ = ["EPHandle", "ElasticBuffer", "EventOverlap"]

# These size DeepEP's memory and tune its network, or allow it a freedom that megamoe does not take.
_BUFFER_HINTS = (
    "num_cpu_bytes",
    "deterministic",
    "allow_hybrid_mode",
    "prefer_overlap_with_compute",
    "sl_idx",
    "num_allocated_qps",
)
_CALL_HINTS = ("num_sms", "num_qps", "async_with_compute_stream", "allocate_on_comm_stream")
_EVENTS = ("previous_event", "previous_event_before_epilogue")


class EventOverlap:
    """The end of a step. Each runs on the current stream, so only another stream has anything to wait for."""

    def __init__(self, event: torch.cuda.Event | None = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *details: object) -> None:
        self.current_stream_wait()


def _await_events(options: dict[str, object]) -> None:
    """Takes them out of the options."""
    for name in _EVENTS:
        given = options.pop(name, None)
        event = given.event if isinstance(given, EventOverlap) else given
        if isinstance(event, torch.cuda.Event):
            event.wait()
        elif event is not None:
            raise TypeError(f"{name} is a {type(given).__name__}; pass the result of capture(), or a step's event")


def _end_of_step(options: dict[str, object]) -> EventOverlap:
    return ElasticBuffer.capture() if options.get("async_with_compute_stream") else EventOverlap()


@dataclass(frozen=True)
class EPHandle:
    # int32 [local experts]: where each expert's rows end. The next one's start at the next multiple of the alignment.
    psum_num_recv_tokens_per_expert: torch.Tensor
    expert_alignment: int
    num_experts: int
    dispatched: unfused.Dispatched


class ElasticBuffer:
    """Every rank makes the same calls. The first dispatch sets up memory, so it must come before any capture."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        *,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int,
        use_fp8_dispatch: bool = True,
        explicitly_destroy: bool = False,
        allow_multiple_reduction: bool = False,
        gpu_timeout_secs: float = DEFAULT_TIMEOUT_S,
        cpu_timeout_secs: float | None = None,
        num_gpu_timeout_secs: float | None = None,
        num_cpu_timeout_secs: float | None = None,
        **options: object,
    ) -> None:
        """The host never waits, so its timeouts have nothing to limit. The `num_` forms are DeepEP's later names.

        The memory follows from the sizes, whatever `num_bytes` is, and a token is always summed in one place.
        """
        require_neutral("ElasticBuffer", options, _BUFFER_HINTS)
        require("use_fp8_dispatch", use_fp8_dispatch, True)
        num_topk = check_range("num_topk", num_topk, 1, MAX_TOPK)
        check_range("num_max_tokens_per_rank", num_max_tokens_per_rank, 1, MAX_SLOTS // num_topk)
        check_features("hidden", hidden)
        self.group = group
        self._sizes = num_max_tokens_per_rank, num_topk, hidden
        self._timeout_s = gpu_timeout_secs if num_gpu_timeout_secs is None else num_gpu_timeout_secs
        self._buffers: dict[int, SymmBuffer] = {}  # by the number of experts, which only a dispatch says
        num_ranks = group.size() if isinstance(group, dist.ProcessGroup) else 1
        self._meeting = get_symm_buffer_for_mega_moe(
            group, num_ranks, 1, 1, BLOCK_K, BLOCK_K, None, self._timeout_s, 1, transport="symmetric"
        )
        word_positions(self._meeting.device)

    @staticmethod
    def capture() -> EventOverlap:
        """What the current stream has queued so far, for a step's `previous_event`."""
        return EventOverlap(torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None)

    def _buffer_for(self, num_experts: int) -> SymmBuffer:
        self._meeting.native()
        num_experts = plain_integer(num_experts)
        if num_experts not in self._buffers:
            self._buffers[num_experts] = get_symm_buffer_for_mega_moe(
                self.group,
                num_experts,
                *self._sizes,
                BLOCK_K,
                self._meeting.device,
                self._timeout_s,
                transport="symmetric",
            )
        return self._buffers[num_experts]

    def dispatch(
        self,
        x: Pair,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        num_experts: int,
        num_max_tokens_per_rank: int | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        expert_alignment: int = ROW_ALIGNMENT,
        do_cpu_sync: bool = False,
        do_handle_copy: bool = True,
        do_expand: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **options: object,
    ) -> tuple[Pair, None, torch.Tensor, EPHandle, EventOverlap]:
        """Returns (E4M3 rows, packed UE8M0 scales), None for the ids, each row's weight, a handle and an event.

        There are rows for the worst routing, and those that belong to no expert are unspecified.
        """
        _await_events(options)
        require_neutral("dispatch", options, _CALL_HINTS, handle=None, do_zero_padding=False)
        if num_max_tokens_per_rank is not None:
            check_range("num_max_tokens_per_rank", num_max_tokens_per_rank, 1, self._sizes[0])
        require("do_cpu_sync", do_cpu_sync, False)
        require("do_expand", do_expand, True)
        expert_alignment = check_alignment("expert_alignment", expert_alignment)
        check_pair("x", x, "pass (FP8 values, scales), as per_token_cast_to_fp8 returns them")
        received = unfused.dispatch(
            x,
            topk_idx,
            topk_weights,
            self._buffer_for(num_experts),
            cumulative_local_expert_recv_stats=cumulative_local_expert_recv_stats,
        )
        (values, scales), weights = as_fp8_pair(received.tokens), received.routing_weights
        counts = received.rows_per_expert.clamp(min=0)  # A failed call has -1.
        starts = first_rows(counts, expert_alignment)
        # The handle does not keep the staged rows, which are as large as those returned.
        received = replace(received, tokens=StagedTokens.empty(0, values.shape[1], values.device))
        if do_handle_copy:
            received = replace(received, topk_idx=topk_idx.clone())

        if expert_alignment != ROW_ALIGNMENT and len(values):
            sources, is_padding = _spread_rows(counts, starts, len(values), expert_alignment)
            values = values.view(torch.int32)[sources].view(values.dtype)
            scales, weights = scales[sources], weights[sources]
            homes = received.homes[sources].masked_fill(is_padding, -1)  # Combine skips these.
            received = replace(received, homes=homes, rows_per_expert=aligned(counts, expert_alignment))
        handle = EPHandle(starts + counts, expert_alignment, num_experts, received)
        recv_x = values, column_major(scales) if use_tma_aligned_col_major_sf else scales
        return recv_x, None, weights, handle, _end_of_step(options)

    def combine(self, x: torch.Tensor, handle: EPHandle, **options: object) -> tuple[torch.Tensor, None, EventOverlap]:
        """Sums each token's BF16 rows on its own rank, applying no weights. The result is item 0."""
        _await_events(options)
        require_neutral("combine", options, _CALL_HINTS, topk_weights=None, bias=None)
        if not isinstance(handle, EPHandle):
            raise TypeError(f"handle is a {type(handle).__name__}; pass the one that dispatch returned")
        buffer = self._buffer_for(handle.num_experts)
        check_tensor("x", x, [torch.bfloat16], (len(handle.dispatched.homes), buffer.hidden), buffer.device)
        return unfused.combine(x, handle.dispatched, buffer), None, _end_of_step(options)

    def barrier(self, use_comm_stream: bool = True) -> None:
        """Holds the current stream, whichever is asked for, until every rank's has come here: a dispatch of nothing."""
        buffer = self._meeting
        buffer.native()
        unfused.dispatch((buffer.x[:0], buffer.x_sf[:0]), buffer.topk_idx[:0], buffer.topk_weights[:0], buffer)

    def check(self) -> None:
        """Waits for the device, and raises CallFailedError if a call failed there."""
        for buffer in (*self._buffers.values(), self._meeting):
            buffer.check()

    def destroy(self) -> None:
        for buffer in (*self._buffers.values(), self._meeting):
            buffer.destroy()
        self.group = None


def _spread_rows(counts: torch.Tensor, starts: torch.Tensor, num_rows: int, alignment: int) -> Pair:
    """For each row under a wider alignment: the dispatched row that it copies, and whether it is only padding."""
    rows = torch.arange(num_rows + len(counts) * (alignment - ROW_ALIGNMENT), dtype=torch.int32, device=counts.device)
    experts = torch.searchsorted(starts, rows, right=True) - 1
    offsets = rows - starts[experts]
    is_padding = offsets >= counts[experts]
    return (first_rows(counts, ROW_ALIGNMENT)[experts] + offsets).masked_fill(is_padding, 0), is_padding
