"""Times the fused layer beside the unfused one and each installed peer, on one GPU, and writes JSON and a plot."""

import argparse
import importlib.util
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import megamoe
import torch
from cases import ERROR_LIMIT, ROUTINGS, Batch, Call, Experts, MakeCall
from contenders import CONTENDERS, OURS, serves, why_missing
from floor import Floor, dense_product, sustained_tflops
from megamoe import testing
from megamoe._runtime.devices import resolve_device
from megamoe.bench.models import MODELS, STORAGE, Storage, model_name
from megamoe.bench.report import device_name
from megamoe.formats.table import DEFAULT_ENCODING, ENCODINGS

RIVAL = "vllm-mxfp4"

Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", type=model_name, choices=list(MODELS), default=["v4-pro", "v4-flash"], help="shapes")
    add("--weights", choices=[*ENCODINGS, "published"], default=DEFAULT_ENCODING, help="published is each model's own")
    add("--tokens", nargs="+", type=int, default=[1, 16, 128, 512, 2048, 8192], help="batch sizes")
    add("--routings", nargs="+", choices=ROUTINGS, default=list(ROUTINGS), help="hot puts one expert in every token")
    add("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS), help="what to time")
    add("--repeats", type=int, default=20, help="calls that each median is of")
    add("--rounds", type=int, default=2, help="turns that each contender takes, in alternating order")
    add("--sustain", type=float, default=3.0, metavar="SECONDS", help="of calls at the largest size; 0 skips them")
    add("--device", help="the current GPU if not given")
    add("--output", type=Path, default=Path("sweep.json"), help="the plot goes beside it, as a PNG")
    options = parser.parse_args()
    if min(*options.tokens, options.repeats) < 1:
        parser.error(f"--tokens is {options.tokens} and --repeats is {options.repeats}; use positive integers")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; use a positive integer")
    if not 0 <= options.sustain <= 3600:
        parser.error(f"--sustain is {options.sustain}; use a number of seconds from 0 to 3600")
    if options.output.suffix != ".json" or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}; name a .json file in a folder that exists")
    for path in (options.output, options.output.with_suffix(".png")):
        if path.exists():
            parser.error(f"{path} exists; remove it, or name another with --output")
    try:
        options.device = resolve_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    return options


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def prepare(names: list[str], experts: Experts) -> tuple[dict[str, MakeCall], dict[str, str]]:
    ready, refused = {}, {}
    for name in names:
        try:
            ready[name] = CONTENDERS[name](experts)
        except Exception as error:  # Peers refuse shapes with whatever exception they like.
            if name in OURS:
                raise
            refused[name] = first_line(error)
    return ready, refused


def measure(batch: Batch, ready: dict[str, MakeCall], repeats: int, rounds: int) -> Row:
    """Checks each contender's output, then times those that are right."""
    row: Row = {"error": {}, "not_timed": {}}
    calls = {}
    sample, expected = batch.sample_reference()
    for name, make_call in ready.items():
        try:
            call = make_call(batch)
            error = testing.relative_error(call()[sample], expected)
        except Exception as failure:
            if name in OURS:
                raise
            row["not_timed"][name] = first_line(failure)
            continue
        if not error <= ERROR_LIMIT:
            row["not_timed"][name] = f"WRONG: {error:.2e} from the reference"
            continue
        row["error"][name] = round(error, 4)
        calls[name] = call
    return {"us": time_in_turns(batch, calls, repeats, rounds), **row}


def time_in_turns(batch: Batch, calls: dict[str, Call], repeats: int, rounds: int) -> dict[str, float]:
    """Every other round is in reverse, since whoever goes first gets the cooler card."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in reversed(calls) if index % 2 else calls:
            batch.rest()
            times[name].append(testing.time_us(calls[name], batch.experts.device, repeats))
    return {name: round(statistics.median(medians), 1) for name, medians in times.items()}


def sustain(batch: Batch, seconds: float) -> Row:
    """The fused layer, and cuBLAS's dense product in the tokens' type."""
    experts = batch.experts
    calls = (CONTENDERS["fused"](experts)(batch), batch.flops), dense_product(experts.device, experts.token_type.dtype)
    ours, dense = (sustained_tflops(call, flops, experts.device, seconds) for call, flops in calls)
    print(f"    Sustained for {seconds:g} s at {len(batch.x)} tokens: {ours:.4g} TFLOPS, ", end="")
    print(f"{ours / dense:.1%} of dense {experts.token_type.name.upper()}'s {dense:.4g}", flush=True)
    return {"model": experts.model, "tokens": len(batch.x), "seconds": seconds, "tflops": ours, "dense_tflops": dense}


def speedup(times: dict[str, float], encoding: str) -> float | None:
    """Over vLLM's fused kernel, on FP8 tokens. Where it cannot read the encoding, over the fastest peer, from BF16."""
    if serves(RIVAL, encoding):
        ours, theirs = times.get("fused"), times.get(RIVAL)
    else:
        ours, theirs = times.get("fused-bf16-in"), min((us for n, us in times.items() if n not in OURS), default=None)
    return round(theirs / ours, 3) if ours and theirs else None


def describe(row: Row, names: list[str]) -> str:
    times = [row["us"].get(name) for name in names] + [row["floor_us"]]
    cells = "".join(f"{'-' if us is None else format(us, '.1f'):>17}" for us in times)
    ratio = f"{row['speedup']:8.2f}x" if row["speedup"] else ""
    return f"{row['model']:11}{row['routing']:8}{row['tokens']:7}{cells}{ratio}"


def main() -> int:
    options = parse_arguments()
    device = options.device
    published = {model: STORAGE.get(model, Storage()).routed for model in options.models}
    encodings = published if options.weights == "published" else dict.fromkeys(published, options.weights)
    wanted = [name for name in options.contenders if any(serves(name, each) for each in encodings.values())]
    if not wanted:
        sys.exit(f"--contenders is {options.contenders}, and none reads --weights {options.weights}; add 'fused'")
    missing = {name: reason for name in wanted if (reason := why_missing(name, device))}
    names = [name for name in wanted if name not in missing]
    floor = Floor.measure(device) if device.type == "cuda" else None
    method = f"median of {options.repeats} in each of {options.rounds} rounds"
    print(f"Microseconds on {device_name(device)}, {method}. {floor or 'The CPU has no floor.'}")
    for name, reason in missing.items():
        print(f"NOT FOUND: {name}: {reason}")
    print(f"{'model':11}{'routing':8}{'tokens':>7}{''.join(f'{name:>17}' for name in [*names, 'floor'])} speed-up")

    rows: list[Row] = []
    sustained: list[Row] = []
    results = {"megamoe": megamoe.__version__, "torch": torch.__version__, "device": device_name(device)}
    document = {**results, "floor": floor and asdict(floor), "not_found": missing, "rows": rows, "sustained": sustained}
    for model, encoding in encodings.items():
        experts = Experts(model, device, encoding=encoding)
        ready, refused = prepare([name for name in names if serves(name, encoding)], experts)
        for routing in options.routings:
            for tokens in options.tokens:
                batch = experts.batch(tokens, routing)
                row = {
                    "model": model,
                    "weights": encoding,
                    "experts": experts.count,
                    "routing": routing,
                    "tokens": tokens,
                }
                row |= {
                    "floor_us": floor and round(floor.us(batch), 1),
                    **measure(batch, ready, options.repeats, options.rounds),
                }
                row["not_timed"] |= refused
                row["speedup"] = speedup(row["us"], encoding)
                rows.append(row)
                print(describe(row, names), flush=True)
                for name, reason in row["not_timed"].items():
                    print(f"    NOT TIMED: {name}: {reason}")
                options.output.write_text(json.dumps(document, indent=1) + "\n")  # An interrupted sweep keeps its rows.
        if options.sustain and "fused" in ready:
            sustained.append(sustain(experts.batch(max(options.tokens)), options.sustain))
            options.output.write_text(json.dumps(document, indent=1) + "\n")

    if importlib.util.find_spec("matplotlib"):
        from plot import plot

        plot(document, options.output.with_suffix(".png"))
        print(f"Wrote {options.output} and {options.output.with_suffix('.png')}")
    else:
        print(f"Wrote {options.output}. The plot was SKIPPED: install matplotlib, then run benchmarks/plot.py on it.")
    return int(any(name in OURS for row in rows for name in row["not_timed"]))


if __name__ == "__main__":
    sys.exit(main())
