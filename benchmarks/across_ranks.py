"""Times the fused layer, the unfused one and each installed peer across this machine's GPUs, and writes a report.

The report has versions, the GPUs' names and the timings, and no host name. A peer's errors are quoted as they came.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cases import ERROR_LIMIT, ROUTINGS, Batch, Call, Experts
from contenders import ACROSS_RANKS, CONTENDERS, OURS, why_missing
from megamoe import testing
from megamoe._runtime import groups
from megamoe._runtime.devices import resolve_device, synchronize
from megamoe._runtime.processes import device_of, meet, spawn_ranks
from megamoe.bench.models import MODELS, model_name
from megamoe.doctor.report import describe_machine
from megamoe.transports.symmetric import SHARED_GPU_VARIABLE
from sweep import first_line

Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", type=model_name, choices=list(MODELS), default=["v4-pro", "v4-flash"], help="shapes")
    add("--tokens", nargs="+", type=int, default=[1, 16, 128, 512, 2048, 8192], help="batch sizes, on each rank")
    add("--routings", nargs="+", choices=ROUTINGS, default=["uniform", "zipf"], help="how tokens choose experts")
    add("--contenders", nargs="+", choices=ACROSS_RANKS, default=list(ACROSS_RANKS), help="what to time")
    add("--num-processes", type=int, default=torch.cuda.device_count() or 2, help="ranks")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu", help="their kind")
    add("--repeats", type=int, default=20, help="calls that each median is of")
    add("--timeout-s", type=int, default=900, help="for each case, with a peer's compiling")
    add("--output", type=Path, default=Path("across_ranks.json"), help="the report")
    options = parser.parse_args()
    for flag in ("--tokens", "--num-processes", "--repeats", "--timeout-s"):
        value = getattr(options, flag[2:].replace("-", "_"))
        if not all(0 < each < 2**24 for each in (value if isinstance(value, list) else [value])):
            parser.error(f"{flag} is {value}; use positive integers below {2**24}")
    for model in options.models:
        if (experts := MODELS[model].num_experts) % options.num_processes:
            parser.error(
                f"--num-processes is {options.num_processes}; use a divisor of the {experts} experts of {model}"
            )
    if options.output.exists() or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}; name a new file in a folder that exists")
    try:
        resolve_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    return options


def measure(batch: Batch, call: Call, repeats: int) -> Row:
    """Every rank must call. A call takes as long as it does on its slowest rank."""
    experts = batch.experts
    sample, expected = batch.sample_reference()
    errors = groups.gather(experts.group, testing.relative_error(call()[sample], expected))
    if wrong := [error for error in errors if not error <= ERROR_LIMIT]:
        return {"not_timed": f"WRONG: {wrong[0]:.2e} from the reference"}
    batch.rest()
    chosen = batch.topk_idx.flatten().bincount(minlength=experts.total).cpu()
    rows = torch.stack(groups.gather(experts.group, chosen)).sum(0).view(-1, experts.count).sum(1)
    times = groups.gather(experts.group, testing.times_us(call, experts.device, repeats, warm_ups=3))
    return {
        "us": round(statistics.median(map(max, zip(*times, strict=True))), 1),
        "us_by_rank": [round(statistics.median(each), 1) for each in times],
        "rows_by_rank": rows.tolist(),
        "error": round(max(errors), 4),
    }


def run_rank(options: argparse.Namespace, model: str, contender: str, log: Path, rank: int, meeting_point: str) -> int:
    """Rank 0 adds a line to `log` for each case, and any rank one for what stops it."""

    def write(line: Row) -> None:
        with log.open("a") as file:
            file.write(json.dumps(line) + "\n")

    signal.alarm(options.timeout_s)  # It ends the process, also in a call that never returns.
    device = device_of(rank, options.device)
    with meet(meeting_point, rank, options.num_processes, options.timeout_s) as group:
        try:
            experts = Experts(model, device, group=group)
            make_call = CONTENDERS[contender](experts)
            for routing, tokens in cases(options):
                signal.alarm(options.timeout_s)
                batch = experts.batch(tokens, routing)
                call = make_call(batch)
                row = measure(batch, call, options.repeats)
                synchronize(device)
                groups.gather(group, None)  # No rank frees its buffer while another reads it.
                del call
                if rank == 0:
                    write(row)
        except Exception as error:  # Peers fail with whatever exception they like.
            write({"stopped": f"rank {rank}: {first_line(error)}"})
            os._exit(1)  # Leaving the group could wait for a rank that waits for this one.
    return 0


def cases(options: argparse.Namespace) -> list[tuple[str, int]]:
    return [(routing, tokens) for routing in options.routings for tokens in options.tokens]


def run_contender(options: argparse.Namespace, model: str, contender: str) -> list[Row]:
    """In processes of its own, so that one which crashes or hangs costs only its own remaining cases."""
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        spawn_ranks(contender, partial(run_rank, options, model, contender, log), options.num_processes)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    results = [line for line in lines if "stopped" not in line]
    reason = next((line["stopped"] for line in lines if "stopped" in line), "a rank crashed, or ran past --timeout-s")
    results += [{"not_timed": reason}] * (len(cases(options)) - len(results))
    return [
        {"model": model, "contender": contender, "routing": routing, "tokens": tokens, **result}
        for (routing, tokens), result in zip(cases(options), results, strict=True)
    ]


def show(rows: list[Row], options: argparse.Namespace) -> None:
    for routing in options.routings:
        own = [row for row in rows if row["routing"] == routing]
        cells = "".join(f"{row.get('us', '-'):>11}" for row in own)
        print(f"{own[0]['model']:12}{own[0]['contender']:18}{routing:8}{cells}", flush=True)
    for reason in dict.fromkeys(row["not_timed"] for row in rows if "not_timed" in row):
        print(f"    NOT TIMED: {reason}")


def main() -> int:
    options = parse_arguments()
    device = resolve_device(options.device)
    is_representative = device.type == "cuda" and options.num_processes <= torch.cuda.device_count()
    if not is_representative:
        os.environ[SHARED_GPU_VARIABLE] = "1"
        print("These timings are NOT REPRESENTATIVE: the ranks do not each have a GPU.")
    missing = {name: reason for name in options.contenders if (reason := why_missing(name, device))}
    for name, reason in missing.items():
        print(f"NOT FOUND: {name}: {reason}")
    rows: list[Row] = []
    report = {
        "machine": {key: value for key, value in describe_machine().items() if key != "host"},
        "ranks": options.num_processes,
        "timings_are_representative": is_representative,
        "not_found": missing,
        "rows": rows,
    }
    options.output.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Microseconds on the slowest of {options.num_processes} ranks, the median of {options.repeats} calls")
    print(f"{'model':12}{'contender':18}{'routing':8}{''.join(f'{tokens:11}' for tokens in options.tokens)}")
    for model in options.models:
        for contender in (name for name in options.contenders if name not in missing):
            rows += (new := run_contender(options, model, contender))
            show(new, options)
            options.output.write_text(json.dumps(report, indent=1) + "\n")  # An interrupted run keeps its rows.
    print(f"Wrote {options.output}")
    return int(not rows or any("not_timed" in row and row["contender"] in OURS for row in rows))


if __name__ == "__main__":
    sys.exit(main())
