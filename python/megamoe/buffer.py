"""One rank's share of the memory that a layer's calls communicate through."""

import itertools
import threading
import weakref
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from megamoe import _native
from megamoe._runtime import groups, waiting
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import DeviceLike, count_sms, resolve_device, resolve_num_sms, synchronize
from megamoe.failures import CallFailedError
from megamoe.formats.packed import layer_shapes
from megamoe.formats.table import DEFAULT_TOKENS
from megamoe.transports import collective, nvshmem, relay, set_up, symmetric, topology
from megamoe.transports.config import DEFAULT_TIMEOUT_S, BufferConfig
from megamoe.transports.protocol import BackwardBatch, Experts, ExpertsBackward, RankSetup, TokenGradients, Transport
from megamoe.transports.workspace import DESTROYED, NO_ROUTING, NativeCall

__all__ = ["CallFailedError", "SymmBuffer", "get_symm_buffer_for_mega_moe"]

_TENSORS = ("buffer", "scratch", "x", "x_sf", "topk_idx", "topk_weights")
_CONNECT = {"symmetric": symmetric.connect, "nvshmem": nvshmem.connect, "collective": collective.connect}

# An operator takes only tensors and numbers, so it finds its buffer here.
_by_number: weakref.WeakValueDictionary[int, "SymmBuffer"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class SymmBuffer:
    """Made by `get_symm_buffer_for_mega_moe`. One buffer serves every layer, one call at a time."""

    def __init__(self, config: BufferConfig, rank: int, memory: Transport, timeout_s: float, num_sms: int) -> None:
        self._transport, self.workspace = memory, memory.workspace
        self.device, self.num_bytes, self.scratch = self.workspace.device, memory.num_bytes, self.workspace.scratch
        self.x_sf: Any  # a tensor, or None in a buffer whose tokens have no scales
        self.buffer, self.x, self.x_sf, self.topk_idx, self.topk_weights = memory.input_views()
        self._first_inputs = self._describe_inputs()

        self.config = config
        self.group: dist.ProcessGroup | None = None
        self.transport = "nvshmem" if config.spans_nodes else "symmetric"
        self.transport_reason = "the ranks are in one process"
        self.rank = rank
        self.num_ranks = config.num_ranks
        self.num_experts = config.num_experts
        self.num_local_experts = config.num_local_experts
        self.num_max_tokens_per_rank = config.num_max_tokens_per_rank
        self.num_topk = config.num_topk
        self.hidden = config.hidden
        self.intermediate_hidden = config.intermediate_hidden
        self.x_sf_format = config.x_sf_format
        self.token_dtype, self.token_type = config.token_dtype, config.token_type
        self.weight_shapes = layer_shapes(self.num_local_experts, self.hidden, self.intermediate_hidden)  # if gated
        self.decode_tokens, self.chunk_tokens = config.collective_tokens()
        self.timeout_s = timeout_s
        self.num_sms = num_sms
        self.num_layers = 0  # MegaMoEs made on it with no tag
        self.checked_weights: dict[object, Any] = {}  # for _call/kernel_weights.py

        self.number = next(_numbers)
        _by_number[self.number] = self
        # The operator claims to write this, so that a compiler neither drops nor reorders the calls that peers wait
        # for. As a parameter it has a fixed address, without which a graph that writes it is not captured.
        with torch.inference_mode(False):
            self.order = torch.nn.Parameter(torch.zeros(1, dtype=torch.int32, device=self.device), requires_grad=False)
        self._calling = threading.RLock()  # A signal handler may call destroy() in the middle of a call.

    def _describe_inputs(self) -> list[tuple[int, torch.Size, torch.dtype]]:
        inputs = self.x, self.x_sf, self.topk_idx, self.topk_weights
        return [(each.data_ptr(), each.shape, each.dtype) for each in inputs if each is not None]

    def has_own_inputs(self) -> bool:
        """Whether `x` and the others are still as they were made, and so need no checks."""
        try:
            return self._describe_inputs() == self._first_inputs
        except (AttributeError, RuntimeError):  # One is no longer a plain tensor.
            return False

    def native(self) -> _native.Rank:
        """The handle for a call. Raises if the buffer is destroyed, or a call is known to have failed."""
        rank = self.workspace.native(self.rank)
        self._transport.check()
        return rank

    def run_layer(self, experts: Experts, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor) -> None:
        """One whole call, on any transport."""
        with self._calling:
            self._transport.run_layer(experts, inputs, identity, y)

    def run_backward(
        self, experts: ExpertsBackward, batch: BackwardBatch, identity: _native.IdentitySource
    ) -> TokenGradients:
        """The backward pass of one call, on any transport."""
        with self._calling:
            return self._transport.run_backward(experts, batch, identity)

    def run(self, call: NativeCall, routing: _native.Routing = NO_ROUTING) -> None:
        """One kernel that reaches the peers through their memory."""
        if not self._transport.maps_peers:
            raise ValueError(
                f"buffer has transport={self.transport!r}, whose rows are not in memory that peers can address; "
                "call megamoe.moe or megamoe.unfused.moe, and not their steps"
            )
        with self._calling:
            self.workspace.run(call, routing)

    def check(self) -> None:
        """Waits for the device, and raises CallFailedError if a call failed there."""
        with self._calling:
            self._synchronize()
        self.native()

    def count_bytes_sent(self) -> int:
        """To other nodes, by this rank's calls so far. It waits for the device."""
        self.check()
        return self.workspace.count_bytes_sent()

    def destroy(self) -> None:
        """Waits for this rank's calls, then frees its memory. A second call does nothing."""
        with self._calling:
            if self.workspace.is_closed:
                return
            self._synchronize()
            self.group = None
            for name in _TENSORS:
                vars(self).pop(name, None)
            self._transport.close()
        _share_sms(self.device)

    def _synchronize(self) -> None:
        if self.device.type == "cuda" and self.num_ranks > 1:
            waiting.interruptibly(lambda: synchronize(self.device))
        else:
            synchronize(self.device)
        waiting.release_collected(self.device)

    def __deepcopy__(self, memo: object) -> "SymmBuffer":
        """A copy of a model shares its buffer, since only all ranks together can make another."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SymmBuffer cannot be pickled, and nor can a module that has one; save its state_dict()")

    def __enter__(self) -> "SymmBuffer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with waiting.cancelling(waiting.live_ranks) if kind is KeyboardInterrupt else nullcontext():
            self.destroy()

    if not TYPE_CHECKING:  # Or a misspelt attribute would pass for one of these.

        def __getattr__(self, name: str) -> None:
            raise AttributeError(DESTROYED if name in _TENSORS else f"a SymmBuffer has no attribute {name!r}")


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
    workspaces = [
        buffer.workspace
        for buffer in list(_by_number.values())
        if buffer.device == device and buffer.group and buffer.workspace.config.num_ranks > 1
    ]
    num_sms = count_sms(device)
    relay_sms = sum(workspace.relay_sms for workspace in workspaces)
    is_crowded = sum(workspace.num_sms for workspace in workspaces) + relay_sms > num_sms
    for workspace in workspaces:
        workspace.share_gpu(num_sms - relay_sms - is_crowded, takes_turns=is_crowded)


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
    token_dtype: torch.dtype = DEFAULT_TOKENS.dtype,
    ranks_per_node: int | None = None,
) -> SymmBuffer:
    """Creates this rank's buffer. Every rank of `group` calls it together; None is a single rank.

    `num_experts` counts all ranks. `timeout_s` bounds each wait for a peer. `num_sms` limits the SMs that
    a call uses. `ring_rows` overrides how many received rows the fused kernel holds at once. A shared
    expert may be `num_shared_experts` times as wide as a routed one. docs/scaling.md explains the next three.
    With `token_dtype=torch.bfloat16` the buffer serves every encoding, and not only those that take FP8 tokens.
    `ranks_per_node` treats each so many ranks as a node, whatever can be mapped.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; pass a torch.distributed process group that has this rank, or None")
    num_ranks = 1 if group is None else group.size()
    sizes = num_ranks, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    options = x_sf_format, ring_rows, num_shared_experts, transport, decode_tokens, chunk_tokens
    config = BufferConfig(*sizes, *options, token_dtype=token_dtype, ranks_per_node=ranks_per_node)

    # NCCL must meet on this rank's GPU. If the device is the bad argument, the current one has to do.
    meeting_device = None
    with suppress(ValueError, RuntimeError, TypeError):
        meeting_device = resolve_device(device)
    if group is not None and not groups.backend_of(group, "cpu"):
        set_up.refuse_capture(meeting_device)  # Telling the others would take the GPU, which is being captured.

    def check_arguments() -> tuple[torch.device, int]:
        resolved = set_up.check_set_up(config, device, timeout_s)
        workers = resolve_num_sms(num_sms, resolved)
        # A call on an earlier buffer could still write to memory that a peer is about to use again.
        synchronize(resolved)
        waiting.release_collected(resolved)
        return resolved, workers

    resolved, workers = groups.on_every_rank(group, check_arguments, meeting_device)
    set_up.compare_with_peers(group, config, resolved)
    choice = topology.choose(transport, group, resolved, config.ranks_per_node)
    config = replace(config, transport=choice.transport, ranks_per_node=choice.ranks_per_node)
    setup = RankSetup(config, group, resolved, timeout_s, workers)
    connect = relay.connect if config.spans_nodes else _CONNECT[choice.transport]
    with torch.inference_mode(False):  # Its inputs are filled later, perhaps outside that mode.
        buffer = SymmBuffer(config, setup.rank, connect(setup), timeout_s, workers)
    buffer.group, buffer.transport, buffer.transport_reason = group, choice.transport, choice.reason
    _share_sms(resolved)
    return buffer
