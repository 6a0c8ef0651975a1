"""What one GPU can tell of several: a link that is slow, and the load of the slowest rank. details.py runs these."""

import megamoe
import torch
from cases import Batch, Call, Experts
from contenders import fused_call
from megamoe import testing, unfused
from megamoe.bench.models import MODELS

_REPEATS = 10


def _host_memory(num_bytes: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def _report(step: str, alone: Call, num_bytes: int, call: Call, compute_us: float, device: torch.device) -> None:
    link_us, both_us = (testing.time_us(each, device, _REPEATS) for each in (alone, call))
    print(
        f"fast link {compute_us:.0f} us, slow link {both_us:.0f} us, "
        f"slow {step} alone {link_us:.0f} us ({num_bytes / link_us / 1e3:.0f} GB/s)"
    )
    print(f"hidden: {(compute_us + link_us - both_us) / min(compute_us, link_us):.0%} of the shorter")


def overlap(experts: Experts, tokens: int = 8192) -> None:
    """Pulls read a copy of the outbox in pinned host memory, which stands in for a slow link."""
    device, batch, buffer = experts.device, experts.batch(tokens), experts.buffer(tokens)
    call = fused_call(batch, buffer)
    expected, compute_us = call().clone(), testing.time_us(call, device, _REPEATS)

    outbox = buffer.buffer[buffer.config.layout().outbox :][: tokens * experts.hidden]
    far_outbox = _host_memory(len(outbox), device)
    buffer.native().pull_from(far_outbox.data_ptr())
    if call().any():
        raise SystemExit("the pulls did not read host memory, which holds zeros")
    far_outbox.copy_(outbox)
    if mismatch := testing.describe_mismatch(call(), expected):
        raise SystemExit(f"the slow link changed the output: {mismatch}")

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
