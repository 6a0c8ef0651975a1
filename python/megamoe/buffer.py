"""One rank's share of the memory that a layer's calls communicate through."""

from contextlib import suppress

import torch
import torch.distributed as dist

from megamoe import _native, symmetric
from megamoe._config import DEFAULT_TIMEOUT_S, BufferConfig, check_timeout
from megamoe._devices import DeviceLike, backend_for, resolve_device, resolve_num_sms, synchronize
from megamoe.quantize import SCALE_FORMATS
from megamoe.weights import WeightShape


class CallFailedError(RuntimeError):
    """A wait ran out on the device. The call's output is NaN, and its buffer can no longer be used."""


class SymmBuffer:
    """Made by `get_symm_buffer_for_mega_moe`. One buffer serves every layer, one call at a time."""

    def __init__(
        self, config: BufferConfig, rank: int, memory: symmetric.SymmetricMemory, timeout_s: float, num_sms: int
    ) -> None:
        self.config = config
        self.rank = rank
        self.num_ranks = config.num_ranks
        self.num_experts = config.num_experts
        self.num_local_experts = config.num_experts // config.num_ranks
        self.num_max_tokens_per_rank = config.num_max_tokens_per_rank
        self.num_topk = config.num_topk
        self.hidden = config.hidden
        self.intermediate_hidden = config.intermediate_hidden
        self.x_sf_format = config.x_sf_format
        self.weight_shapes = (
            WeightShape(self.num_local_experts, 2 * self.intermediate_hidden, self.hidden, gated=True),
            WeightShape(self.num_local_experts, self.hidden, self.intermediate_hidden, gated=False),
        )
        self.device = memory.local.device
        self.timeout_s = timeout_s
        self.num_sms = num_sms
        self.timeline = _native.Timeline(0, 0)  # Off, except within record_timeline.

        layout = config.layout()
        self.num_bytes = layout.symmetric_bytes + layout.scratch_bytes
        self.buffer = memory.local
        self.x = self._view(layout.x, torch.float8_e4m3fn, self.hidden)
        self.x_sf = self._view(layout.x_sf, SCALE_FORMATS[self.x_sf_format], self.hidden // _native.BLOCK_K)
        self.topk_idx = self._view(layout.topk_idx, torch.int64, self.num_topk)
        self.topk_weights = self._view(layout.topk_weights, torch.float32, self.num_topk)

        scratch = torch.zeros(layout.scratch_bytes, dtype=torch.uint8, device=self.device)
        failure = torch.zeros(
            _native.FAILURE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda"
        )
        self._owned: object = (memory, scratch, failure)
        self._rank: _native.Rank | None = _native.Rank(
            shape=config.shape(),
            layout=layout,
            index=rank,
            num_workers=num_sms,
            timeout_ns=int(timeout_s * 1e9),
            failure=failure.data_ptr(),
            scratch=scratch.data_ptr(),
            symmetric=memory.addresses,
        )
        backend_for(self.device)  # Loads the kernels now, while no peer is waiting.
        synchronize(self.device)

    def _view(self, offset: int, dtype: torch.dtype, columns: int) -> torch.Tensor:
        num_bytes = self.num_max_tokens_per_rank * columns * dtype.itemsize
        return self.buffer[offset : offset + num_bytes].view(dtype).view(-1, columns)

    def native(self) -> _native.Rank:
        """The handle for a call. Raises if the buffer is destroyed, or a call is known to have failed."""
        if self._rank is None:
            raise RuntimeError("buffer has been destroyed; create another with get_symm_buffer_for_mega_moe")
        if failure := self._rank.failure():
            what, peer, expected, seen = failure
            raise CallFailedError(
                f"rank {self.rank} ran out of time (timeout_s={self.timeout_s:g}) waiting for the {what} "
                f"of rank {peer}: expected {expected}, saw {seen}. "
                "Every rank must make the same calls in the same order; "
                "destroy this buffer and create another on every rank"
            )
        return self._rank

    def check(self) -> None:
        """Waits for the device, and raises CallFailedError if a call failed there."""
        synchronize(self.device)
        self.native()

    def destroy(self) -> None:
        """Waits for this rank's calls, then frees its memory. A second call does nothing."""
        if self._rank is None:
            return
        synchronize(self.device)
        self._rank = self._owned = None
        del self.buffer, self.x, self.x_sf, self.topk_idx, self.topk_weights

    def __enter__(self) -> "SymmBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()


def check_set_up(config: BufferConfig, device: DeviceLike, timeout_s: float) -> torch.device:
    config.validate()
    check_timeout(timeout_s)
    resolved = resolve_device(device)
    if resolved.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a buffer cannot be created during CUDA graph capture; create it before the capture begins")
    return resolved


def get_symm_buffer_for_mega_moe(
    group: dist.ProcessGroup | None,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    device: DeviceLike = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    num_sms: int | None = None,
    *,
    x_sf_format: str = "ue8m0",
    ring_rows: int | None = None,
) -> SymmBuffer:
    """Creates this rank's buffer. Every rank of `group` calls it together; None is a single rank.

    `num_experts` counts all ranks. `timeout_s` bounds each wait for a peer. `num_sms` limits the SMs that
    a call uses. `ring_rows` overrides how many received rows the fused kernel holds at once.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; pass a torch.distributed process group that has this rank, or None")
    num_ranks = 1 if group is None else group.size()
    config = BufferConfig(
        num_ranks, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, x_sf_format, ring_rows
    )

    def check_arguments() -> tuple[torch.device, int]:
        resolved = check_set_up(config, device, timeout_s)
        return resolved, resolve_num_sms(num_sms, resolved)

    if group is None or num_ranks == 1:
        resolved, workers = check_arguments()
    else:
        # NCCL must meet on this rank's GPU. If the device is the bad argument, the current one has to do.
        meeting_device = None
        with suppress(ValueError, RuntimeError, TypeError):
            meeting_device = resolve_device(device)
        resolved, workers = symmetric.on_every_rank(group, check_arguments, meeting_device)
        for peer, (peer_config, peer_type) in enumerate(symmetric.gather(group, (config, resolved.type), resolved)):
            config.check_same_as(peer_config, peer)
            if peer_type != resolved.type:
                raise ValueError(
                    f"device is {resolved} here but {peer_type} on rank {peer}; use one kind on every rank"
                )
    memory = symmetric.allocate(group, config.layout().symmetric_bytes, resolved)
    return SymmBuffer(config, 0 if group is None else group.rank(), memory, timeout_s, workers)
