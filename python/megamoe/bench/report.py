"""What the harness prints and writes."""

import json
import math
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

import megamoe
from megamoe._runtime.devices import backend_name
from megamoe.bench.options import Options
from megamoe.formats.packed import layer_shapes
from megamoe.formats.table import DEFAULT_ENCODING, widest_tokens


@dataclass
class Checks:
    rounds: int = 0
    sampled_tokens: int = 0
    worst_error: float = 0.0
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Timing:
    rank: int
    tokens: int
    received_rows: int
    fused_us: float
    unfused_us: float
    speedup: float
    tflops: float
    memory_gb_s: float
    link_gb_s: float

    @staticmethod
    def of(
        options: Options, rank: int, tokens: int, counts: torch.Tensor, fused_us: float, unfused_us: float
    ) -> "Timing":
        """`counts` is rows by [source rank, destination rank, local expert]. docs/benchmark.md explains the rates."""
        hidden, inner = options.hidden, options.intermediate_hidden
        received, sent = int(counts[:, rank].sum()), int(counts[rank].sum())
        from_peers = received - int(counts[rank, rank].sum())
        routed, shared = options.storage
        shapes = layer_shapes(1, hidden, inner, options.variant.is_gated)
        touched, shared_rows = int(counts[:, rank].sum(0).count_nonzero()), tokens if shared else 0
        weight_bytes = touched * sum(shape.packed_bytes(routed) for shape in shapes)
        if shared and tokens:
            weight_bytes += sum(shape.packed_bytes(shared) for shape in shapes)
        value_bytes = widest_tokens(routed).dtype.itemsize
        memory = (
            weight_bytes
            + (received + shared_rows) * (hidden + 2 * inner) * value_bytes
            + (4 * (sent + shared_rows) + (2 + value_bytes) * tokens) * hidden
        )
        return Timing(
            rank=rank,
            tokens=tokens,
            received_rows=received,
            fused_us=fused_us,
            unfused_us=unfused_us,
            speedup=unfused_us / fused_us,
            tflops=2 * (received + shared_rows) * sum(shape.rows * shape.k for shape in shapes) / fused_us / 1e6,
            memory_gb_s=memory / fused_us / 1e3,
            link_gb_s=(2 + value_bytes) * from_peers * hidden / fused_us / 1e3,
        )


def say(options: Options, text: str) -> None:
    # JSON on standard output has it to itself.
    print(text, file=sys.stderr if options.json == "-" else sys.stdout, flush=True)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def describe_run(options: Options, device: torch.device) -> str:
    capacity = options.num_max_tokens_per_rank
    fewest = max(capacity - options.num_max_removed_tokens, 0)
    tokens = options.num_tokens or (capacity if fewest == capacity else f"{fewest} to {capacity}")
    ranks = "1 rank" if options.num_processes == 1 else f"{options.num_processes} ranks"
    lines = [
        f"megamoe {megamoe.__version__}: {ranks} on {device_name(device)}",
        f"{options.num_experts} experts, top-{options.num_topk}, H {options.hidden}, I {options.intermediate_hidden}, "
        f"{tokens} tokens a rank (capacity {capacity}), {options.masked_ratio:.0%} of slots masked",
    ]
    if (options.activation, options.activation_alpha, options.activation_beta, options.biases) != ("swiglu", 1, 0, 0):
        lines.append(
            f"{options.activation} with alpha {options.activation_alpha:g}, beta {options.activation_beta:g} and clamp "
            f"{options.activation_clamp:g}, {'with' if options.biases else 'without'} biases"
        )
    if options.storage != (DEFAULT_ENCODING, None):
        shared = options.storage.shared
        lines.append(f"{options.weights} experts" + (f", and a shared one in {shared}" if shared else ""))
    if options.notes:
        lines.append(f"Picked for this machine: {'; '.join(options.notes)}.")
    return "\n".join(lines)


def describe_buffer(buffer: megamoe.SymmBuffer) -> str:
    return f"Back end {backend_name(buffer.device)}, transport {buffer.transport}: {buffer.transport_reason}."


def describe_checks(checks: Checks, limit: float) -> str:
    if checks.problems:
        return "\n".join(f"MISMATCH on {problem}" for problem in checks.problems)
    if checks.rounds == 0:
        return "All checks were SKIPPED (--num-correctness-tests 0)."
    reference = (
        f"{checks.sampled_tokens} sampled tokens are within {checks.worst_error:.1e} "
        f"of the float64 reference (limit {limit:.0e})."
        if checks.sampled_tokens
        else "The reference check was SKIPPED: no rank had a token."
    )
    rounds = f"{checks.rounds} of {checks.rounds} rounds"
    return f"Fused equals unfused bit for bit, outputs and statistics, in {rounds}.\n{reference}"


def timing_caveat(options: Options) -> str | None:
    if options.device == "cpu":
        return "the CPU back end is for checking results, not for speed"
    return "ranks share a GPU and take turns on it" if options.shares_device else None


def describe_timings(options: Options, timings: list[Timing]) -> str:
    caveat = timing_caveat(options)
    lines = ["rank  tokens     rows    fused us   TFLOPS  memory GB/s  link GB/s  unfused us  speed-up"]
    lines += [
        f"{t.rank:4} {t.tokens:7} {t.received_rows:8} {t.fused_us:11.1f} {t.tflops:8.{3 if t.tflops < 1 else 1}f} "
        f"{t.memory_gb_s:12.1f} {t.link_gb_s:10.1f} {t.unfused_us:11.1f} {t.speedup:8.2f}x{' *' if caveat else ''}"
        for t in timings
    ]
    if caveat:
        lines.append(f"* Timings are not representative: {caveat}.")
    return "\n".join(lines)


def write_json(options: Options, buffer: megamoe.SymmBuffer, checks: Checks, timings: list[Timing]) -> None:
    if options.json is None:
        return

    def finite(values: dict[str, object]) -> dict[str, object]:
        return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}

    status = "failed" if checks.problems else "passed" if checks.rounds else "skipped"
    document = {
        "megamoe": megamoe.__version__,
        "torch": torch.__version__,
        "device": device_name(buffer.device),
        "backend": backend_name(buffer.device),
        "transport": buffer.transport,
        "options": finite(asdict(options)),
        "checks": {"status": status, **finite(asdict(checks))},
        "timings_are_representative": timing_caveat(options) is None,
        "ranks": [asdict(timing) for timing in timings],
    }
    text = json.dumps(document, indent=2)
    if options.json == "-":
        print(text, flush=True)
    else:
        Path(options.json).write_text(text + "\n")
