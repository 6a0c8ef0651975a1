"""benchmarks/across_ranks.py. Stand-ins take the place of the peers, whose own kernels need GPUs."""

import json
import signal
import socket
import sys
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import across_ranks
import megamoe
import pytest
import torch
from contenders import CONTENDERS
from megamoe import reference
from megamoe.bench.models import MODELS, Model
from megamoe.compat import deep_ep
from test_scripts import run

pytestmark = pytest.mark.slow

SMALL = ["--models", "granite-1b", "--tokens", "1", "5", "--repeats", "2", "--num-processes", "2"]
RUN_RANK, QUANTIZE = across_ranks.run_rank, megamoe.quantize_fp8


def test_the_report(device, tmp_path):
    output, wanted = tmp_path / "report.json", ["--contenders", "fused", "deepep-decode"]
    result = run("benchmarks/across_ranks.py", *SMALL, *wanted, "--device", device.type, "--output", output)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(text := output.read_text())
    rows = [row for row in report["rows"] if row["contender"] == "fused"]
    assert len(rows) == 4 and len(report["rows"]) + 4 * len(report["not_found"]) == 8
    for row in rows:
        assert sum(row["rows_by_rank"]) == 2 * 8 * row["tokens"] and 0 < row["error"] < 6e-2
        assert row["us"] >= max(row["us_by_rank"]) and str(row["us"]) in result.stdout
    assert report["timings_are_representative"] == (device.type == "cuda" and torch.cuda.device_count() > 1)
    assert f'"{socket.gethostname()}"' not in text
    again = run("benchmarks/across_ranks.py", *SMALL, "--output", output)
    assert again.returncode == 2 and "name a new file" in again.stderr and output.read_text() == text


def grouped_gemm_in_pytorch(rows, weights, out, ends, use_psum_layout):
    start = 0
    for end, matrix in zip(ends.tolist(), reference.dequantize_block_fp8(*weights), strict=True):
        out[start:end] = reference.dequantize_fp8(rows[0][start:end], rows[1][start:end]) @ matrix.T
        start = -(-end // 8) * 8


def hang():
    assert signal.alarm(1) > 0, "the case has no limit"
    time.sleep(600)


def faulty(fault, experts):
    def make_call(batch):
        call = CONTENDERS["fused"](experts)(batch)
        if experts.rank == 0 or len(batch.x) == 1:
            return call
        return {"wrong": lambda: -call(), "raises": lambda: 1 / 0, "hangs": hang}[fault]

    return make_call


def with_stand_ins(fault, *arguments):
    gemms = SimpleNamespace(
        get_mk_alignment_for_contiguous_layout=lambda: 8, m_grouped_fp8_gemm_nt_contiguous=grouped_gemm_in_pytorch
    )
    MODELS["granite-1b"] = Model(256, 128, 4, 2)
    sys.modules.update(deep_ep=deep_ep, deep_gemm=gemms)
    CONTENDERS["vllm-mxfp4"] = partial(faulty, fault)
    megamoe.quantize_fp8 = lambda x, _: QUANTIZE(x)  # The stand-in would round tokens with other scales a second time.
    with torch.compiler.set_stance("force_eager"), mock.patch("torch.cuda.is_available", return_value=False):
        return RUN_RANK(*arguments)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong", "WRONG: 2.00e+00"), ("raises", "rank 1: ZeroDivisionError"), ("hangs", "ran past --timeout-s")],
)
def test_a_faulty_peer_costs_only_its_own_cases(tmp_path, monkeypatch, fault, reason):
    flags = "--device cpu --routings hot --contenders vllm-mxfp4 deepep-decode --output"
    monkeypatch.setattr(sys, "argv", ["", *SMALL, *flags.split(), str(tmp_path / "report.json")])
    monkeypatch.setattr(across_ranks, "why_missing", lambda *_: None)
    monkeypatch.setattr(across_ranks, "run_rank", partial(with_stand_ins, fault))
    monkeypatch.setenv(across_ranks.SHARED_GPU_VARIABLE, "1")
    assert across_ranks.main() == 0
    first, second, *others = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert "us" in first and reason in second["not_timed"] and "us" not in second
    assert [row.get("not_timed") for row in others] == [None, None]
