"""What one GPU can tell of several: a link that is slow, and the load of the slowest rank. details.py runs these."""

import statistics

import megamoe
import torch
from cases import Batch, Call, Experts
from contenders import fused_call
from megamoe import testing, unfused
from megamoe._runtime.devices import backend_for
from megamoe.bench.models import MODELS, Model
from megamoe.transports.workspace import SymmetricMemory, Workspace
from round_trips import excess_us

_REPEATS, _LINK_TURNS = 10, 100


def _host_memory(num_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def _report(step: str, alone: Call, num_bytes: int, call: Call, compute_us: float, device: torch.device) -> None:
    # Other users of the host change its speed from moment to moment, so the two take short turns.
    num_turns = _LINK_TURNS if device.type == "cuda" else 1
    turns = [[testing.time_us(each, device, repeats=1, warm_ups=0) for each in (alone, call)] for _ in range(num_turns)]
    link_us = statistics.median(first for first, _ in turns)
    both_us = link_us + statistics.median(second - first for first, second in turns)
    print(
        f"fast link {compute_us:.0f} us, slow link {both_us:.0f} us, "
        f"slow {step} alone {link_us:.0f} us ({num_bytes / link_us / 1e3:.0f} GB/s)"
    )
    print(f"hidden: {(compute_us + link_us - both_us) / min(compute_us, link_us):.0%} of the shorter")


def _round_trip_us(buffer: megamoe.SymmBuffer) -> float:
    """What host memory adds to writing a word and reading it back."""
    device, far = buffer.device, _host_memory(len(buffer.buffer), buffer.device)
    on_host = Workspace(buffer.config, 0, SymmetricMemory(buffer.buffer, [far.data_ptr()], far), buffer.timeout_s, 1)
    echo = torch.zeros(1, dtype=torch.int64, device=device)

    def handshake(workspace: Workspace) -> torch.Tensor:
        backend_for(device).handshake(workspace.native(), 1, echo.data_ptr())
        return echo

    return excess_us(lambda: handshake(on_host), lambda: handshake(buffer.workspace), device)


def _read_from_host(batch: Batch, buffer: megamoe.SymmBuffer) -> torch.Tensor:
    """Makes pulls read a copy of the outbox in host memory. That is returned, and must outlive the calls."""
    call = fused_call(batch, buffer)
    expected = call().clone()
    outbox = buffer.buffer[buffer.config.layout().outbox :][: batch.x.numel()]
    far_outbox = _host_memory(len(outbox), buffer.device)
    buffer.native().pull_from(far_outbox.data_ptr())
    if call().any():
        raise SystemExit("the pulls did not read host memory, which holds zeros")
    far_outbox.copy_(outbox)
    if mismatch := testing.describe_mismatch(call(), expected):
        raise SystemExit(f"the slow link changed the output: {mismatch}")
    return far_outbox


def in_flight(experts: Experts, tile_rows: int = 128) -> None:
    """A puller's rate over the slow link. Two blocks run, so that its latency is the limit, and not its rate."""
    small = Experts(experts.model, experts.device, Model(experts.hidden, 1024, 8, 1), count=8)
    batch, buffer = small.batch(small.count * tile_rows), small.buffer(small.count * tile_rows, num_sms=2)
    batch.topk_idx = torch.arange(len(batch.x), device=small.device)[:, None] % small.count

    def gb_per_s() -> float:
        with megamoe.record_timeline(buffer) as timeline:
            fused_call(batch, buffer)()
        pulls = [span for span in timeline.spans() if (span.track, span.activity) == ("puller", "pull")]
        num_bytes = len({span.tile for span in pulls}) * tile_rows * small.hidden
        return num_bytes / sum(span.end_us - span.start_us for span in pulls) / 1e3

    trip, _far_outbox = _round_trip_us(buffer), _read_from_host(batch, buffer)
    rate = statistics.median(gb_per_s() for _ in range(3))
    num_sms = torch.cuda.get_device_properties(small.device).multi_processor_count
    print(f"{rate:.1f} GB/s a block, or {rate * num_sms:.0f} in {num_sms}, at {trip:.2f} us more latency than L2's")


def overlap(experts: Experts, tokens: int = 8192) -> None:
    """Pulls read a copy of the outbox in pinned host memory, which stands in for a slow link."""
    device, batch, buffer = experts.device, experts.batch(tokens), experts.buffer(tokens)
    call = fused_call(batch, buffer)
    compute_us, _far_outbox = testing.time_us(call, device, _REPEATS), _read_from_host(batch, buffer)
    x = batch.tokens

    def dispatch() -> torch.Tensor:
        return unfused.dispatch(x, batch.topk_idx, batch.topk_weights, buffer).homes

    _report("dispatch", dispatch, batch.topk_idx.numel() * experts.hidden, call, compute_us, device)

    if device.type == "cuda":
        with megamoe.record_timeline(buffer) as timeline:
            call()
        spans = timeline.spans()
        ends = torch.tensor([span.end_us for span in spans if span.activity == "push"])
        shares = ends.histc(10, 0, max(span.end_us for span in spans)) / len(ends)
        print("results pushed in each tenth of the call:", " ".join(f"{share:.0%}" for share in shares.tolist()))


def pushes(experts: Experts, tokens: int = 8192) -> None:
    """Results go to pinned host memory. The sum reads those that an earlier call left on the device."""
    device, batch, buffer = experts.device, experts.batch(tokens), experts.buffer(tokens)
    received = unfused.dispatch(batch.tokens, batch.topk_idx, batch.topk_weights, buffer)
    rows, call = batch.x.new_zeros((len(received.homes), experts.hidden)), fused_call(batch, buffer)

    def combine() -> torch.Tensor:
        return unfused.combine(rows, received, buffer)

    compute_us = testing.time_us(call, device, _REPEATS)
    num_bytes = batch.topk_idx.numel() * batch.x[0].nbytes
    slots, far_slots = buffer.buffer[buffer.config.layout().results :][:num_bytes], _host_memory(num_bytes, device)
    buffer.native().push_to(far_slots.data_ptr())
    call()
    if not torch.equal(slots.cpu(), far_slots):
        raise SystemExit("host memory did not get the results")
    _report("combine", combine, num_bytes, call, compute_us, device)


def heaviest_batches(share: Experts, num_ranks: int, tokens: int) -> list[Batch]:
    """With uniform routing on every rank: the rows of the rank that gets most, and of the one that uses most experts.

    They are regrouped into whole tokens, so that staging and the sum cost what they do for a rank's own.
    """
    generator = torch.Generator(share.device).manual_seed(tokens)
    scores = torch.rand(num_ranks * tokens, num_ranks * share.count, device=share.device, generator=generator)
    counts = scores.topk(share.topk).indices.flatten().bincount(minlength=scores.shape[1]).view(num_ranks, -1)
    batches = []
    for rank in {int(counts.sum(1).argmax()), int(counts.count_nonzero(1).argmax())}:
        ids = torch.repeat_interleave(counts[rank])
        ids = torch.nn.functional.pad(ids, (0, -len(ids) % share.topk), value=-1).view(share.topk, -1).T
        batches.append(share.batch(len(ids)))
        batches[-1].topk_idx = ids.contiguous()
    return batches


def spread(experts: Experts) -> None:
    """The slowest rank's arithmetic when the model's experts are spread over more ranks, each with as many tokens."""
    for num_ranks in (8, 16, 32, 64):
        count = MODELS[experts.model].num_experts // num_ranks
        if count < experts.topk:
            break
        share, results = Experts(experts.model, experts.device, count=count), []
        for tokens in (16, 128, 8192):
            batches, times = heaviest_batches(share, num_ranks, tokens), []
            for batch in batches:
                batch.rest()
                times.append(testing.time_us(fused_call(batch, share.buffer(len(batch.x))), share.device))
            load = max(int((batch.topk_idx >= 0).sum()) for batch in batches) / (tokens * share.topk)
            results.append(f"{tokens} tokens {max(times):.0f} us, with up to {load:.2f}x the mean rows")
        print(f"{num_ranks:2} ranks of {count} experts:", "; ".join(results))
