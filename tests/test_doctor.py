"""`megamoe doctor`, on a machine that works and on ones that do not."""

import json
import re
import subprocess
import sys

import megamoe
import pytest
import torch
from megamoe.__main__ import main
from megamoe._runtime.devices import backend_name

ONE_CPU_RANK = ["doctor", "--device", "cpu", "--num-processes", "1"]


def failures(capsys, *flags):
    assert main([*ONE_CPU_RANK, "--json", *flags]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"]
    return {check["name"]: check["failures"][0] for check in report["checks"] if not check["passed"]}


@pytest.mark.parametrize("transport", ["auto", "collective"])
@pytest.mark.slow
def test_spawned_ranks(device, transport):
    flags = ["--device", device.type, "--num-processes", "2", "--transport", transport, "--json"]
    run = subprocess.run([sys.executable, "-m", "megamoe", "doctor", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    (machine,) = report["machines"]
    assert machine["versions"]["megamoe"] == megamoe.__version__
    assert len(machine["gpus"]) == len(machine["peer_access"]) == torch.cuda.device_count()
    assert [rank["backend"] for rank in report["ranks"]] == [backend_name(device)] * 2
    assert backend_name(device) in machine["backends"]
    assert report["transport"]["tested"] == transport.replace("auto", "symmetric")
    assert [check["passed"] for check in report["checks"]] == [True] * 5


def test_the_text(capsys):
    assert main(ONE_CPU_RANK) == 0
    text = capsys.readouterr().out
    for part in ("Versions: megamoe", "Back ends: cpu", "peer access", "auto picks symmetric, because", "ok     fused"):
        assert part in text
    assert main([*ONE_CPU_RANK, "--transport", "nvshmem"]) == 1
    text = capsys.readouterr().out
    assert "FAILED set-up" in text and "Fix: use a GPU, or another transport" in text


@pytest.mark.parametrize(
    ("module", "name"),
    [(megamoe.unfused, "fused equals unfused"), (megamoe.reference, "close to the float64 reference")],
)
def test_a_wrong_result_is_found(module, name, monkeypatch, capsys):
    monkeypatch.setattr(module, "moe", lambda *arguments, real=module.moe, **options: 1.2 * real(*arguments, **options))
    found = failures(capsys)
    assert list(found) == [name] and "megamoe soak" in found[name]["fix"]


def test_data_that_changes_on_the_way_is_found(monkeypatch, capsys):
    def start(link, sent, sends=(), receives=()):
        return lambda: sent * 1.01 if sent.dtype == torch.bfloat16 else sent

    monkeypatch.setattr("megamoe.transports.link.Link.start", start)
    assert list(failures(capsys, "--transport", "collective")) == ["the ranks together equal one alone"]


def test_a_gpu_that_cannot_be_used_is_a_finding(monkeypatch, capsys):
    monkeypatch.setattr("megamoe.doctor.options.why_unsupported", lambda device: "it is too old; use another")
    found = failures(capsys, "--device", "cuda")
    assert found == {"the GPUs can be used": {"ranks": [0], "problem": "it is too old", "fix": "use another"}}


@pytest.mark.parametrize(("has_kernels", "reason"), [(True, "because"), (False, "which were never built")])
def test_what_was_not_checked_is_said(has_kernels, reason, monkeypatch, capsys):
    monkeypatch.setattr("megamoe.doctor.launch.HAS_KERNELS", has_kernels)
    assert main(ONE_CPU_RANK) == 0
    text = capsys.readouterr().out
    assert f"Not checked: the GPU kernels, {reason}" in text and "Not checked: the links between GPUs" in text
    assert "Everything passed" not in text


def test_the_versions_of_the_driver_and_nvcc(tmp_path, monkeypatch, capsys):
    for name, answer in (("nvidia-smi", "580.65.06"), ("nvcc", "Cuda compilation tools, release 12.8, V12.8.93")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {answer}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(ONE_CPU_RANK) == 0
    assert "driver 580.65.06, nvcc 12.8.93" in capsys.readouterr().out


@pytest.mark.slow
def test_between_nodes_both_transports_are_checked_and_timed():
    flags = ["--device", "cpu", "--num-processes", "2", "--ranks-per-node", "1"]
    run = subprocess.run([sys.executable, "-m", "megamoe", "doctor", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "auto picks collective" in run.stdout and "ok     nvshmem: the ranks together equal one alone" in run.stdout
    collective, relayed, faster = re.search(
        r"(\d+) us on collective and (\d+) us on nvshmem: (\w+)", run.stdout
    ).groups()
    assert collective == relayed or (faster == "nvshmem") == (int(relayed) < int(collective))
