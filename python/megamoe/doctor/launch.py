"""Starts the ranks, examines each, and joins what they find."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megamoe._runtime import groups
from megamoe._runtime.devices import HAS_KERNELS, backend_name, why_unsupported
from megamoe._runtime.processes import device_of, meet, ranks_here, spawn_ranks, under_torchrun
from megamoe.doctor import self_test
from megamoe.doctor.options import Options
from megamoe.doctor.report import Report, as_text, describe_machine
from megamoe.doctor.self_test import Finding
from megamoe.transports import nvshmem, symmetric, topology
from megamoe.transports.topology import group_for_buffer

_CANNOT_MEET = (
    "check that every rank is alive and can reach the others; "
    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the network interface to use"
)


def run(options: Options) -> int:
    """Returns the exit status."""
    if options.device == "cuda" and ranks_here(options.num_processes) > torch.cuda.device_count():
        os.environ[symmetric.SHARED_GPU_VARIABLE] = "1"
    if under_torchrun():
        return _run_rank(options, int(os.environ["RANK"]), "env://")
    if options.num_processes == 1:
        return _run_rank(options, 0, None)
    return spawn_ranks("megamoe doctor", partial(_run_rank, options), options.num_processes)


class _Examination:
    """One rank's. It holds only plain values, so that it can be sent to the others."""

    def __init__(self, options: Options, rank: int, device: torch.device) -> None:
        self.machine = describe_machine()
        self.rank = {"rank": rank, "host": self.machine["host"], "device": str(device), "backend": None}
        self.not_checked = _gaps_on(device)
        self.gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        self.transport: dict[str, str] | None = None
        self.times_us: dict[str, float] = {}
        self.findings = [Finding.of_error("the GPUs can be used", options.gpu_problem)] if options.gpu_problem else []

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A step that raises, as each does on every rank if on any, ends the examination."""
        try:
            yield
        except (RuntimeError, ValueError, OSError) as error:
            self.findings.append(Finding.of_error(name, error))
            raise _StepFailedError from error
        self.findings.append(Finding(name))

    def examine(self, options: Options, group: dist.ProcessGroup | None, device: torch.device) -> None:
        with self.step("set-up"):
            auto = topology.choose("auto", group, device, options.ranks_per_node)
            tested = auto.transport if options.transport == "auto" else options.transport
            self.transport = {"auto": auto.transport, "reason": auto.reason, "tested": tested}
            self.rank["backend"] = groups.on_every_rank(group, lambda: backend_name(device))
            first = _buffer_arguments(options, group, device, tested)
            buffer = self_test.make_buffer(**first)
        with self.step("the calls end"), buffer:
            findings = self_test.run(buffer)
        self.findings += findings
        if options.transport == "auto" and tested == "collective" and self._can_relay(options, group, device):
            self._compare(first, _buffer_arguments(options, group, device, "nvshmem"))

    def _can_relay(self, options: Options, group: dist.ProcessGroup | None, device: torch.device) -> bool:
        if device.type == "cpu":
            return options.ranks_per_node is not None  # Its stand-in for NVSHMEM needs one machine.
        if reason := next(filter(None, groups.gather(group, nvshmem.why_no_relay())), None):
            self.not_checked.append(f"transport 'nvshmem', because {reason}")
        return not reason

    def _compare(self, collective: dict[str, Any], relayed: dict[str, Any]) -> None:
        with self.step("nvshmem: set-up, and the calls end"), self_test.make_buffer(**relayed) as buffer:
            findings = self_test.run(buffer)
        self.findings += [replace(finding, name=f"nvshmem: {finding.name}") for finding in findings]
        with self.step("both transports can be timed"):
            self.times_us = {each["transport"]: self_test.time_decoding(**each) for each in (collective, relayed)}


def _buffer_arguments(
    options: Options, group: dist.ProcessGroup | None, device: torch.device, transport: str
) -> dict[str, Any]:
    own = {"transport": transport, "ranks_per_node": options.ranks_per_node, "timeout_s": options.timeout_s}
    return {"group": group_for_buffer(group, device, transport, options.ranks_per_node), "device": device, **own}


def _gaps_on(device: torch.device) -> list[str]:
    if device.type == "cuda":
        return []
    if not HAS_KERNELS:
        return ["the GPU kernels, which were never built; reinstall megamoe with nvcc on PATH and MEGAMOE_CUDA=ON"]
    reason = why_unsupported(torch.device("cuda")) or "--device is cpu"
    return [f"the GPU kernels, because {reason.partition(';')[0]}"]


class _StepFailedError(Exception):
    pass


def _run_rank(options: Options, rank: int, meeting_point: str | None) -> int:
    device = device_of(rank, options.device)
    own, report = _Examination(options, rank, device), None
    try:
        # The ranks start up to a minute apart, and wait here for one whose call runs out of time.
        with meet(meeting_point, rank, options.num_processes, 2 * options.timeout_s + 60) as group:
            with suppress(_StepFailedError):
                own.examine(options, group, device)
            report = _join(groups.gather(group, own))
            if rank == 0:
                _print(report, options)
            groups.gather(group, None)  # The launcher ends every rank as soon as one exits with a failure.
    except RuntimeError as error:
        if report is None:
            own.findings.append(Finding("the ranks meet", str(error).splitlines()[0], _CANNOT_MEET))
            report = _join([own])
            _print(report, options)
    assert report is not None
    return 0 if report["passed"] else 1


def _join(examinations: list[_Examination]) -> Report:
    failures: dict[str, dict[Finding, list[object]]] = {}
    for each in examinations:
        for finding in each.findings:
            ranks_by_finding = failures.setdefault(finding.name, defaultdict(list))
            if finding.problem:
                ranks_by_finding[finding].append(each.rank["rank"])
    not_checked = list(dict.fromkeys(gap for each in examinations for gap in each.not_checked))
    if len({each.gpu for each in examinations}) == 1:
        not_checked.append("the links between GPUs, which takes ranks on at least two")
    return {
        "machines": list({json.dumps(each.machine): each.machine for each in examinations}.values()),
        "ranks": [each.rank for each in examinations],
        "transport": examinations[0].transport,
        "times_us": {
            name: max(each.times_us.get(name, 0) for each in examinations) for name in examinations[0].times_us
        },
        "checks": [
            {
                "name": name,
                "passed": not found,
                "failures": [{"ranks": ranks, "problem": one.problem, "fix": one.fix} for one, ranks in found.items()],
            }
            for name, found in failures.items()
        ],
        "not_checked": not_checked,
        "passed": not any(failures.values()),
    }


def _print(report: Report, options: Options) -> None:
    print(json.dumps(report, indent=2) if options.json else as_text(report), flush=True)
