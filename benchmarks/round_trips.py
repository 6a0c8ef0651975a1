"""Counts the link's round trips that a one-token call makes in a row, with two ranks on one GPU.

Each rank takes a stand-in for its peer's memory, which holds the peer's routes and token from an earlier call, and
receives offsets, flags and results. A rank polls only its own memory, as over NVLink, so a kernel forwards the flags.
The call is timed with the stand-ins on the device, and in pinned host memory.
"""

import statistics
from collections.abc import Callable
from functools import partial

import megamoe
import torch
from cases import Experts
from megamoe import testing
from megamoe.local import LocalRanks
from megamoe.transports.mapped import MappedTransport
from megamoe.transports.workspace import SymmetricMemory

_TURNS, _MOST_POLLS, _TIMED_POLLS = 15, 1_000_000, 200
_SMS, _TIMEOUT_S = 56, 5
# They hold all flags of two ranks. Each warp polls one cache line, since two polls of a line would take turns.
_FLAG_WORDS = 512
# `ready` and `done`. The offsets travel beside the first.
_FLAGS_IN_A_ROW = 2


def _buffer_with_peer_at(direct: megamoe.SymmBuffer, address: int) -> megamoe.SymmBuffer:
    local, addresses = direct.buffer.clone(), [address, address]
    local[: direct.config.layout().symmetric_data] = 0
    addresses[direct.rank] = local.data_ptr()
    transport = MappedTransport(direct.config, direct.rank, SymmetricMemory(local, addresses), _TIMEOUT_S, _SMS)
    return megamoe.SymmBuffer(direct.config, direct.rank, transport, _TIMEOUT_S, _SMS)


class Link:
    """Two ranks that repeat the call which `direct` have made twice."""

    def __init__(self, direct: list[megamoe.SymmBuffer], streams: list[torch.cuda.Stream], on_host: bool) -> None:
        self.layout, self.streams = direct[0].config.layout(), streams
        self.stand_ins = [each.buffer.cpu().pin_memory() if on_host else each.buffer.clone() for each in direct]
        self.buffers = [_buffer_with_peer_at(each, self.stand_ins[1 - each.rank].data_ptr()) for each in direct]
        self.in_l2 = [each.buffer for each in direct] if on_host else self.stand_ins
        written = direct[0].buffer[: self.layout.nonces].view(torch.int64).bool().repeat_interleave(2).int()
        self.used = torch.nn.functional.pad(written, (0, _FLAG_WORDS - len(written)))
        self.done_flags = len(written) - 2 - int(written.flip(0).argmax())  # They are the last two.
        for memory in self.stand_ins:
            memory[: self.layout.symmetric_data] = self.result_in(memory)[:] = 0
        for rank in range(2):  # Loading it would wait for a rank that waits for it.
            self.forward(rank, most_polls=0)

    def result_in(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[self.layout.results :][: self.buffers[0].hidden * torch.bfloat16.itemsize]

    def forward(self, rank: int, most_polls: int = _MOST_POLLS, awaits_call: bool = True) -> None:
        from forwarder import forward_flags  # Only PyTorch's builds for a GPU bring Triton.

        buffer = self.buffers[rank]
        sent, arrived = self.stand_ins[rank].view(torch.int32), buffer.buffer.view(torch.int32)
        started = buffer.scratch[self.layout.worker_tickets :].view(torch.int32) if awaits_call else self.used
        done = arrived[self.done_flags + 1 - rank :]
        forward_flags[(1,)](
            sent, arrived, self.used, started, done, most_polls, _FLAG_WORDS, num_warps=_FLAG_WORDS // 32
        )

    def call(self, step: Callable[[megamoe.SymmBuffer], object]) -> None:
        main = torch.cuda.current_stream()
        for memory in self.in_l2:  # What a peer has just written is in its L2, and a poll is compared with L2 too.
            memory.view(torch.int64).max()
        jobs = [partial(self.forward, rank) for rank in range(2)] + [partial(step, each) for each in self.buffers]
        for stream, job in zip(self.streams, jobs, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                job()
        for stream in self.streams:
            main.wait_stream(stream)

    def poll(self) -> None:
        self.forward(0, _TIMED_POLLS, awaits_call=False)

    def check(self) -> None:
        for buffer, memory in zip(self.buffers, self.stand_ins, strict=True):
            buffer.check()
            if not torch.equal(self.result_in(memory).cpu(), self.result_in(buffer.buffer).cpu()):
                raise SystemExit("the result that crossed the link is not that of the direct call")


def excess_us(slow: Callable[[], object], fast: Callable[[], object], device: torch.device) -> float:
    return statistics.median(testing.time_us(slow, device) - testing.time_us(fast, device) for _ in range(_TURNS))


def measure(hidden: int, intermediate: int, topk: int, device: torch.device) -> tuple[float, float]:
    """What host memory adds to a call, and to one poll. A token's first expert is on the other rank."""
    generator = torch.Generator(device).manual_seed(0)
    stored = [testing.random_experts(topk, hidden, intermediate, generator) for _ in range(2)]
    weights = [megamoe.transform_weights_for_mega_moe(*each) for each in stored]
    ranks = LocalRanks(2, 2 * topk, 1, topk, hidden, intermediate, device, _TIMEOUT_S, _SMS)
    outputs = torch.empty(2, 1, hidden, dtype=torch.bfloat16, device=device)
    for buffer in ranks.buffers:
        x, ids, routing_weights = testing.random_inputs(1, hidden, topk, topk, generator)
        ids[0] = torch.arange(topk) + topk * buffer.rank
        ids[0, 0] = topk * (1 - buffer.rank)
        testing.fill_buffer(buffer, megamoe.quantize_fp8(x), ids, routing_weights)

    def step(buffer: megamoe.SymmBuffer) -> None:
        megamoe.fp8_fp4_mega_moe(outputs[buffer.rank], *weights[buffer.rank], buffer)

    for _ in range(2):  # Calls alternate between two copies of the offsets.
        ranks.run(step)
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in range(4)]
    far, near = (Link(ranks.buffers, streams, on_host) for on_host in (True, False))
    poll_us = excess_us(far.poll, near.poll, device) / _TIMED_POLLS
    call_us = excess_us(partial(far.call, step), partial(near.call, step), device)
    far.check()
    near.check()
    return call_us, poll_us


def round_trips(experts: Experts) -> None:
    """One token on each of two ranks, with experts too small to hide the link, and with the model's own."""
    for intermediate, topk in ((128, 1), (experts.intermediate, experts.topk)):
        call_us, trip_us = measure(experts.hidden, intermediate, topk, experts.device)
        # A peer's write takes half a trip. Forwarding adds the way back, and half a trip between polls.
        trips = call_us / trip_us - _FLAGS_IN_A_ROW
        print(f"I = {intermediate}, top-{topk}: {call_us:.2f} us more, at {trip_us:.2f} us a trip: {trips:.1f} trips")
