"""What each rank of the harness does."""

import time
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

import megamoe
from megamoe import testing
from megamoe._runtime import groups
from megamoe.bench import report
from megamoe.bench.options import Options
from megamoe.bench.report import Checks, Timing
from megamoe.bench.workload import Workload
from megamoe.transports.topology import group_for_buffer

T = TypeVar("T")

_SAMPLE_TOKENS = 16
_STATISTICS_START = 1000  # not zero, so that a call that overwrites instead of adding is caught
_PROGRESS_INTERVAL_S = 2.0


class RankRun:
    def __init__(self, options: Options, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.options, self.group, self.device = options, group, device
        self.rank = group.rank() if group else 0
        self.error_limit = testing.reference_limit(*options.storage.encodings)
        # A rank started by hand has a terminal of its own.
        self.speaks = self.rank == 0 or options.local_rank_idx is not None
        self.say(report.describe_run(options, device))
        self.buffer = megamoe.get_symm_buffer_for_mega_moe(
            group_for_buffer(group, device, options.transport, options.ranks_per_node),
            options.num_experts,
            options.num_max_tokens_per_rank,
            options.num_topk,
            options.hidden,
            options.intermediate_hidden,
            device=device,
            timeout_s=options.timeout_s,
            transport=options.transport,
            ranks_per_node=options.ranks_per_node,
            token_dtype=options.storage.token_type.dtype,
        )
        self.say(report.describe_buffer(self.buffer))

    def say(self, text: str) -> None:
        if self.speaks:
            report.say(self.options, text)

    def gather(self, value: T) -> list[T]:
        return groups.gather(self.group, value)

    def barrier(self) -> None:
        self.buffer.check()
        self.gather(None)

    def run(self) -> int:
        """Returns the exit status, which is the same on every rank."""
        with self.buffer:
            if self.options.ncu_profile_only:
                workload = Workload(self.options, self.buffer, 0)
                self.barrier()
                workload.fused()
                self.barrier()
                self.say("Made one fused call. Checks and timing were SKIPPED (--ncu-profile-only).")
                return 0

            checks = self.check()
            self.say(report.describe_checks(checks, self.error_limit))
            timings = [] if checks.problems else self.gather(self.measure())
            if timings:
                self.say(report.describe_timings(self.options, timings))
            if self.rank == 0:
                report.write_json(self.options, self.buffer, checks, timings)
            self.barrier()  # The launcher ends every rank as soon as one exits with a failure.
            return 1 if checks.problems else 0

    def check(self) -> Checks:
        checks, rounds, spoke_at = Checks(), self.options.num_correctness_tests, -_PROGRESS_INTERVAL_S
        while checks.rounds < rounds and not checks.problems:
            if time.monotonic() - spoke_at >= _PROGRESS_INTERVAL_S:
                self.say(f"Checking, round {checks.rounds + 1} of {rounds} ...")
                spoke_at = time.monotonic()
            results = self.gather(self.check_round(checks.rounds))
            checks.rounds += 1
            for rank, (found, rank_error, rank_sampled) in enumerate(results):
                checks.problems += [f"rank {rank}, round {checks.rounds}: {problem}" for problem in found]
                checks.worst_error = max(checks.worst_error, rank_error)
                checks.sampled_tokens += rank_sampled
        return checks

    def check_round(self, index: int) -> tuple[list[str], float, int]:
        """This rank's problems, its error against the reference, and the tokens that it sampled."""
        workload = Workload(self.options, self.buffer, index)
        self.barrier()
        problems = self.compare_with_unfused(workload)
        error, sampled = self.compare_with_reference(workload)
        if not error <= self.error_limit:
            problems.append(f"output is {error:.2e} from the float64 reference; the limit is {self.error_limit:.0e}")
        return problems, error, sampled

    def compare_with_unfused(self, workload: Workload) -> list[str]:
        def counters() -> torch.Tensor:
            return torch.full(
                (self.buffer.num_local_experts,), _STATISTICS_START, dtype=torch.int32, device=self.device
            )

        expected_statistics = counters()
        expected = workload.unfused(expected_statistics)
        problems = []
        for name, call in (("fp8_fp4_mega_moe", workload.fused), ("moe", workload.fused_from_bf16)):
            statistics = counters()
            y = call(statistics)
            self.buffer.check()
            if mismatch := testing.describe_mismatch(y, expected):
                problems.append(f"output [token, feature] of {name} against unfused: {mismatch}")
            if mismatch := testing.describe_mismatch(statistics, expected_statistics):
                problems.append(f"statistics [local expert] of {name} against unfused: {mismatch}")
        received = self.count_rows(workload).sum(0)[self.rank].to(self.device, torch.int32)
        if mismatch := testing.describe_mismatch(expected_statistics, received + _STATISTICS_START):
            problems.append(f"statistics [local expert] of unfused against the routing: {mismatch}")
        return problems

    def compare_with_reference(self, workload: Workload) -> tuple[float, int]:
        """Each rank works out what its own experts add to every rank's sample."""
        count = min(_SAMPLE_TOKENS, workload.num_tokens)
        sample = torch.linspace(0, workload.num_tokens - 1, count, dtype=torch.float64).long().to(self.device)
        if isinstance(workload.tokens, torch.Tensor):
            x = workload.tokens[sample].double()
        else:
            values, scales = workload.tokens
            x = megamoe.reference.dequantize_fp8(values.view(torch.uint8)[sample].view(values.dtype), scales[sample])
        samples = self.gather(
            (x.cpu(), workload.inputs.topk_idx[sample].cpu(), workload.inputs.topk_weights[sample].cpu())
        )
        no_slots = x[:, :0]  # They leave only this rank's shared expert.
        shared = megamoe.reference.moe(
            x, no_slots, no_slots, workload.w1, workload.w2, **workload.variant, **workload.stored_shared
        ).cpu()
        x, topk_idx, topk_weights = (torch.cat(parts).to(self.device) for parts in zip(*samples, strict=True))
        expected = megamoe.reference.moe(
            x,
            topk_idx,
            topk_weights,
            workload.w1,
            workload.w2,
            encoding=self.options.weights,
            first_expert=self.rank * self.buffer.num_local_experts,
            **workload.variant,
        ).cpu()
        if self.group:
            dist.all_reduce(expected, group=self.group)
        first = sum(len(parts[0]) for parts in samples[: self.rank])
        return testing.relative_error(workload.y[sample].cpu(), expected[first : first + count] + shared), count

    def count_rows(self, workload: Workload) -> torch.Tensor:
        """[source rank, destination rank, local expert]"""
        ids = workload.inputs.topk_idx.cpu()
        counts = torch.bincount(ids[ids >= 0], minlength=self.options.num_experts)
        return torch.stack(self.gather(counts)).view(self.buffer.num_ranks, self.buffer.num_ranks, -1)

    def measure(self) -> Timing:
        workload = Workload(self.options, self.buffer, self.options.num_correctness_tests)
        representative = self.device.type == "cuda" and not any(self.gather(self.options.shares_device))
        repeats, warm_ups = (20, 3) if representative else (3, 1)
        times = []
        for name, call in (("fused", workload.fused), ("unfused", workload.unfused)):
            self.say(f"Timing the {name} path ...")
            self.barrier()
            times.append(testing.time_us(call, self.device, repeats, warm_ups))
        self.barrier()
        if self.options.dump_profile_traces:
            self.dump_trace(workload, Path(self.options.dump_profile_traces))
        return Timing.of(self.options, self.rank, workload.num_tokens, self.count_rows(workload), *times)

    def dump_trace(self, workload: Workload, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with torch.profiler.profile(acc_events=True) as profile:
            self.barrier()
            for name, call in (("mega_moe fused", workload.fused), ("unfused", workload.unfused)):
                with torch.profiler.record_function(name):
                    call()
            self.barrier()
        profile.export_chrome_trace(str(folder / f"mega_moe_rank{self.rank}.json"))
        self.say(f"Wrote a trace for each rank to {folder}")
