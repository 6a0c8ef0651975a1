"""One rank's share of the memory that a layer's calls communicate through."""

import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from megamoe import _native, _set_up, _waiting, failures, symmetric
from megamoe._checks import k_blocks_in
from megamoe._config import DEFAULT_TIMEOUT_S, BufferConfig
from megamoe._devices import DeviceLike, backend_for, count_sms, resolve_device, resolve_num_sms, synchronize
from megamoe.failures import CallFailedError
from megamoe.quantize import SCALE_FORMATS
from megamoe.transports import nvshmem, topology
from megamoe.weights import layer_shapes

__all__ = ["CallFailedError", "SymmBuffer", "get_symm_buffer_for_mega_moe"]

_TENSORS = ("buffer", "scratch", "x", "x_sf", "topk_idx", "topk_weights")
_DESTROYED = "buffer has been destroyed; create another with get_symm_buffer_for_mega_moe"

# An operator takes only tensors and numbers, so it finds its buffer here.
_by_number: weakref.WeakValueDictionary[int, "SymmBuffer"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class SymmBuffer:
    """Made by `get_symm_buffer_for_mega_moe`. One buffer serves every layer, one call at a time."""

    def __init__(
        self, config: BufferConfig, rank: int, memory: symmetric.SymmetricMemory, timeout_s: float, num_sms: int
    ) -> None:
        _set_up.check_addresses(rank, memory)
        self._describe(config, rank, memory.local.device, timeout_s, num_sms)
        layout = config.layout()
        self.num_bytes = layout.symmetric_bytes + layout.scratch_bytes
        self._view_inputs(memory.local)

        self.scratch = torch.zeros(layout.scratch_bytes, dtype=torch.uint8, device=self.device)
        on_gpu = self.device.type == "cuda"
        status = torch.zeros(_native.STATUS_BYTES, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        self._rank: _native.Rank | None = _native.Rank(
            shape=config.shape(),
            layout=layout,
            index=rank,
            num_workers=num_sms,
            timeout_ns=int(timeout_s * 1e9),
            status=status.data_ptr(),
            scratch=self.scratch.data_ptr(),
            symmetric=memory.addresses,
            owner=(memory, self.scratch, status),
        )
        self._blocks_on_peers = not on_gpu and self.num_ranks > 1
        self._finalizer: weakref.finalize[..., SymmBuffer] = weakref.finalize(
            self, _waiting.release_after_calls, [self._rank].clear, self.device
        )
        _waiting.live_ranks.add(self._rank)
        backend_for(self.device)  # Loads the kernels now, while no peer is waiting.
        synchronize(self.device)

    def _describe(self, config: BufferConfig, rank: int, device: torch.device, timeout_s: float, num_sms: int) -> None:
        self.config = config
        self.group: dist.ProcessGroup | None = None
        self.transport, self.transport_reason = "symmetric", "the ranks are in one process"
        self.rank = rank
        self.num_ranks = config.num_ranks
        self.num_experts = config.num_experts
        self.num_local_experts = config.num_experts // config.num_ranks
        self.num_max_tokens_per_rank = config.num_max_tokens_per_rank
        self.num_topk = config.num_topk
        self.hidden = config.hidden
        self.intermediate_hidden = config.intermediate_hidden
        self.x_sf_format = config.x_sf_format
        self.weight_shapes = layer_shapes(self.num_local_experts, self.hidden, self.intermediate_hidden)
        self.device = device
        self.timeout_s = timeout_s
        self.num_sms = num_sms
        self.timeline = _native.Timeline(0, 0)  # Off, except within record_timeline.
        self.num_layers = 0  # MegaMoEs made on it with no tag
        self.checked_weights: dict[object, Any] = {}  # for _kernel_weights.py
        self._takes_turns = False

        self.number = next(_numbers)
        _by_number[self.number] = self
        # The operator claims to write this, so that a compiler neither drops nor reorders the calls that peers wait
        # for. As a parameter it has a fixed address, without which a graph that writes it is not captured.
        with torch.inference_mode(False):
            self.order = torch.nn.Parameter(torch.zeros(1, dtype=torch.int32, device=device), requires_grad=False)
        self._calling = threading.RLock()  # A signal handler may call destroy() in the middle of a call.

    def _view_inputs(self, memory: torch.Tensor, left_out: int = 0) -> None:
        """`memory` is the symmetric bytes, from `left_out` on."""

        def view(offset: int, dtype: torch.dtype, columns: int) -> torch.Tensor:
            num_bytes = self.num_max_tokens_per_rank * columns * dtype.itemsize
            return memory[offset - left_out :][:num_bytes].view(dtype).view(-1, columns)

        layout = self.config.layout()
        self.buffer = memory
        self.x = view(layout.x, torch.float8_e4m3fn, self.hidden)
        self.x_sf = view(layout.x_sf, SCALE_FORMATS[self.x_sf_format], k_blocks_in(self.hidden))
        self.topk_idx = view(layout.topk_idx, torch.int64, self.num_topk)
        self.topk_weights = view(layout.topk_weights, torch.float32, self.num_topk)
        self._first_inputs = self._describe_inputs()

    def _describe_inputs(self) -> list[tuple[int, torch.Size, torch.dtype]]:
        return [
            (each.data_ptr(), each.shape, each.dtype) for each in (self.x, self.x_sf, self.topk_idx, self.topk_weights)
        ]

    def has_own_inputs(self) -> bool:
        """Whether `x` and the others are still as they were made, and so need no checks."""
        try:
            return self._describe_inputs() == self._first_inputs
        except (AttributeError, RuntimeError):  # One is no longer a plain tensor.
            return False

    def native(self) -> _native.Rank:
        """The handle for a call. Raises if the buffer is destroyed, or a call is known to have failed."""
        if self._rank is None:
            raise RuntimeError(_DESTROYED)
        if failure := self._rank.failure():
            raise failures.explain(self.rank, self.timeout_s, *failure)
        return self._rank

    def run(self, call: Callable[[_native.Backend, _native.Rank], None]) -> None:
        """Makes one call that involves the peers. A GPU only queues it, and the CPU runs it to its end."""
        with self._calling:
            backend, rank = backend_for(self.device), self.native()
            if self._takes_turns:
                backend.take_turn()
            if self._blocks_on_peers:
                _waiting.interruptibly(lambda: call(backend, rank))
            else:
                call(backend, rank)

    def check(self) -> None:
        """Waits for the device, and raises CallFailedError if a call failed there."""
        with self._calling:
            self._synchronize()
        self.native()

    def destroy(self) -> None:
        """Waits for this rank's calls, then frees its memory. A second call does nothing."""
        with self._calling:
            if self._rank is None:
                return
            self._synchronize()
            self._finalizer.detach()
            self._rank = self.group = None
            for name in _TENSORS:
                vars(self).pop(name, None)
        _share_sms(self.device)

    def _synchronize(self) -> None:
        if self.device.type == "cuda" and self.num_ranks > 1:
            _waiting.interruptibly(lambda: synchronize(self.device))
        else:
            synchronize(self.device)
        _waiting.release_collected(self.device)

    def __deepcopy__(self, memo: object) -> "SymmBuffer":
        """A copy of a model shares its buffer, since only all ranks together can make another."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SymmBuffer cannot be pickled, and nor can a module that has one; save its state_dict()")

    def __enter__(self) -> "SymmBuffer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with _waiting.cancelling(_waiting.live_ranks) if kind is KeyboardInterrupt else nullcontext():
            self.destroy()

    if not TYPE_CHECKING:  # Or a misspelt attribute would pass for one of these.

        def __getattr__(self, name: str) -> None:
            raise AttributeError(_DESTROYED if name in _TENSORS else f"a SymmBuffer has no attribute {name!r}")


def buffer_numbered(number: int) -> SymmBuffer:
    if (buffer := _by_number.get(number)) is None:
        raise RuntimeError(f"buffer_number is {number}, and no such buffer is alive; keep it while its graphs run")
    return buffer


def _share_sms(device: torch.device) -> None:
    """A call holds its SMs while it waits for peers, who may have started a call on another buffer first.

    So where calls on a GPU's buffers could not all run at once, each leaves an SM free, on which another can end.
    """
    if device.type != "cuda":
        return
    buffers = [
        (buffer, buffer._rank)
        for buffer in list(_by_number.values())
        if buffer.device == device and buffer.group and buffer.num_ranks > 1 and buffer.transport != "collective"
    ]
    num_sms = count_sms(device)
    is_crowded = sum(buffer.num_sms for buffer, _ in buffers) > num_sms
    for buffer, rank in buffers:
        if rank is not None:
            rank.num_workers, buffer._takes_turns = min(buffer.num_sms, num_sms - is_crowded), is_crowded


def greeter_of(buffer: SymmBuffer) -> _set_up.Greeter:
    return _set_up.Greeter(buffer.rank, buffer.native(), buffer.config, buffer.buffer)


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
    num_shared_experts: int = 1,
    transport: str = "auto",
    decode_tokens: int | None = None,
    chunk_tokens: int | None = None,
) -> SymmBuffer:
    """Creates this rank's buffer. Every rank of `group` calls it together; None is a single rank.

    `num_experts` counts all ranks. `timeout_s` bounds each wait for a peer. `num_sms` limits the SMs that
    a call uses. `ring_rows` overrides how many received rows the fused kernel holds at once. A shared
    expert may be `num_shared_experts` times as wide as a routed one. docs/scaling.md explains the last three.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; pass a torch.distributed process group that has this rank, or None")
    num_ranks = 1 if group is None else group.size()
    sizes = num_ranks, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    config = BufferConfig(*sizes, x_sf_format, ring_rows, num_shared_experts, transport, decode_tokens, chunk_tokens)

    # NCCL must meet on this rank's GPU. If the device is the bad argument, the current one has to do.
    meeting_device = None
    with suppress(ValueError, RuntimeError, TypeError):
        meeting_device = resolve_device(device)
    if group is not None and not symmetric.backend_of(group, "cpu"):
        _set_up.refuse_capture(meeting_device)  # Telling the others would take the GPU, which is being captured.

    def check_arguments() -> tuple[torch.device, int]:
        resolved = _set_up.check_set_up(config, device, timeout_s)
        workers = resolve_num_sms(num_sms, resolved)
        # A call on an earlier buffer could still write to memory that a peer is about to use again.
        synchronize(resolved)
        _waiting.release_collected(resolved)
        return resolved, workers

    resolved, workers = symmetric.on_every_rank(group, check_arguments, meeting_device)
    _set_up.compare_with_peers(group, config, resolved)
    choice = topology.choose(transport, group, resolved)
    create = _create_collective if choice.transport == "collective" else _create_mapped
    with torch.inference_mode(False):  # Its inputs are filled later, perhaps outside that mode.
        buffer = create(replace(config, transport=choice.transport), group, resolved, timeout_s, workers)
    buffer.group, (buffer.transport, buffer.transport_reason) = group, choice
    _share_sms(resolved)
    return buffer


def _create_mapped(
    config: BufferConfig, group: dist.ProcessGroup | None, device: torch.device, timeout_s: float, num_sms: int
) -> SymmBuffer:
    allocate = nvshmem.allocate if config.transport == "nvshmem" else symmetric.allocate
    memory = allocate(group, config.layout().symmetric_bytes, device)
    rank = 0 if group is None else group.rank()
    buffer = symmetric.on_every_rank(group, lambda: SymmBuffer(config, rank, memory, timeout_s, num_sms), device)
    greeter = greeter_of(buffer)
    nonces = symmetric.gather(group, symmetric.on_every_rank(group, greeter.handshake, device), device)
    symmetric.on_every_rank(group, lambda: greeter.verify(nonces), device)
    return buffer


def _create_collective(
    config: BufferConfig, group: dist.ProcessGroup | None, device: torch.device, timeout_s: float, num_sms: int
) -> SymmBuffer:
    from megamoe.transports.collective import CollectiveBuffer  # It builds on this module.

    buffer = symmetric.on_every_rank(group, lambda: CollectiveBuffer(config, group, device, timeout_s, num_sms), device)
    buffer.connect()
    return buffer
