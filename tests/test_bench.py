"""The harness, as users run it."""

import json
import os
import subprocess
import sys

import megamoe
import pytest
import torch
from megamoe import testing
from megamoe.__main__ import main
from processes import free_port

SMALL = ["--hidden", "256", "--intermediate-hidden", "128", "--num-experts", "8", "--num-topk", "2"]
SMALL += ["--num-max-tokens-per-rank", "24"]
ONE_CPU_RANK = ["bench", "--device", "cpu", "--num-processes", "1", *SMALL]


def start(*arguments, launcher=(), **environment):
    command = [sys.executable, *launcher, "-m", "megamoe", "bench", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, output + errors
    return output


@pytest.mark.slow
def test_no_flags_picks_a_run_and_says_which():
    output = finish(start())
    assert "Picked for this machine" in output
    assert "Fused equals unfused bit for bit" in output
    assert "TFLOPS" in output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model", "gpt-oss"], "swiglu with alpha 1.702, beta 1 and clamp 7, with biases"),
        (["--model", "kimi-k3"], "situ with alpha 4, beta 25 and clamp inf, without biases"),
        (["--model", "kimi-k3", "--activation-clamp", "5", "--biases", "1"], "swiglu with alpha 1, beta 0 and clamp 5"),
        (["--model", "v3"], "block_fp8 experts, and a shared one in block_fp8"),
        (["--model", "v4-flash", "--transport", "collective"], "mxfp4 experts, and a shared one in block_fp8"),
        (["--model", "v4-pro", "--weights", "block_fp8", "--shared-expert", "none"], "block_fp8 experts\n"),
        (["--model", "qwen3-235b", "--activation", "geglu"], "bf16 experts\n"),
        (["--model", "kimi-k2.5"], "int4 experts, and a shared one in bf16"),
        (["--model", "glm-5", "--activation", "relu2"], "nvfp4 experts, and a shared one in nvfp4"),
        (["--model", "glm-4.7"], "row_fp8 experts, and a shared one in row_fp8"),
        (["--model", "v4.1-flash", "--weights", "mxfp4_bf16"], "mxfp4_bf16 experts, and a shared one in mxfp8"),
        (["--activation", "swiglustep"], "swiglustep with alpha 1, beta 0 and clamp 10"),
    ],
)
def test_a_model_brings_its_variant(flags, expected, capsys):
    assert main([*ONE_CPU_RANK, "--hidden", "192", *flags]) == 0
    assert expected in capsys.readouterr().out


def test_spawned_ranks_with_json_and_traces(device, tmp_path):
    flags = ["--num-max-removed-tokens", 20, "--masked-ratio", 0.3, "--fast-math", 0, "--activation-clamp", 7]
    flags += ["--num-correctness-tests", 3, "--dump-profile-traces", tmp_path / "traces", "--json"]
    result = json.loads(finish(start("--device", device.type, "--num-processes", 2, *SMALL, *flags)))
    assert (result["checks"]["status"], result["checks"]["rounds"]) == ("passed", 3)
    assert result["timings_are_representative"] == (device.type == "cuda" and torch.cuda.device_count() > 1)
    tokens = [rank["tokens"] for rank in result["ranks"]]
    assert len(set(tokens)) == 2
    assert 0 < sum(rank["received_rows"] for rank in result["ranks"]) < 2 * sum(tokens)
    assert all(rank["link_gb_s"] > 0 for rank in result["ranks"])
    traces = list((tmp_path / "traces").iterdir())
    assert len(traces) == 2
    assert all("mega_moe" in trace.read_text() for trace in traces)


NAME_THREADS_AFTERWARDS = """
import pathlib, sys
from megamoe.__main__ import main
status = main(sys.argv[1:])
print("threads:", *(path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
sys.exit(status)
"""


@pytest.mark.slow
def test_no_thread_of_the_group_outlives_a_profiled_rank(tmp_path):
    """One that frees a tensor while Python ends aborts the process."""
    command = [sys.executable, "-c", NAME_THREADS_AFTERWARDS, "bench", "--device", "cpu", "--num-processes", "2"]
    command += [*SMALL, "--dump-profile-traces", tmp_path, "--local-rank-idx"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"MASTER_PORT": free_port()}}
    for rank in [subprocess.Popen([*command, index], text=True, **options) for index in "01"]:
        assert "gloo" not in finish(rank).split("threads:")[1]


@pytest.mark.slow
def test_spawned_ranks_on_the_collective_transport(device):
    flags = ["--num-max-tokens-per-rank", 200, "--transport", "collective", "--shared-expert", "mxfp4", "--json"]
    result = json.loads(finish(start("--device", device.type, "--num-processes", 2, *SMALL, *flags)))
    assert (result["checks"]["status"], result["transport"]) == ("passed", "collective")


@pytest.mark.slow
def test_under_torchrun(device):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    output = finish(start("--device", device.type, *SMALL, launcher=launcher, GLOO_SOCKET_IFNAME="lo"))
    assert "2 ranks" in output
    assert output.count("Fused equals unfused") == 1


@pytest.mark.slow
def test_ranks_started_separately():
    flags, port = ["--device", "cpu", "--num-processes", 2, *SMALL, "--ncu-profile-only"], free_port()
    for process in [start(*flags, "--local-rank-idx", rank, MASTER_PORT=port) for rank in range(2)]:
        assert "Made one fused call" in finish(process)


def test_profile_only_makes_exactly_one_fused_call(monkeypatch):
    calls = []
    monkeypatch.setattr(megamoe, "fp8_fp4_mega_moe", lambda *arguments, **_: calls.append(len(arguments[0])))
    assert main([*ONE_CPU_RANK, "--ncu-profile-only", "--num-tokens", "5"]) == 0
    assert calls == [5]


@pytest.mark.parametrize("target", ["output", "statistics"])
def test_one_flipped_bit_fails_the_check(device, target, monkeypatch, capsys, tmp_path):
    fused = megamoe.fp8_fp4_mega_moe

    def flipped(y, *arguments, **keywords):
        fused(y, *arguments, **keywords)
        if target == "output":
            y.view(torch.int16)[13, 77] ^= 1
        else:
            keywords["cumulative_local_expert_recv_stats"][5] ^= 1

    monkeypatch.setattr(megamoe, "fp8_fp4_mega_moe", flipped)
    assert main([*ONE_CPU_RANK, "--device", device.type, "--json", str(tmp_path / "result.json")]) == 1
    output = capsys.readouterr().out
    assert f"MISMATCH on rank 0, round 1: {target}" in output
    assert ("1 of 6144 values differ, first at [13, 77]" if target == "output" else "first at [5]") in output
    assert json.loads((tmp_path / "result.json").read_text())["checks"]["status"] == "failed"


def test_a_mistake_that_both_paths_share_fails_the_reference(monkeypatch, capsys):
    transform = megamoe.transform_weights_for_mega_moe
    monkeypatch.setattr(
        megamoe,
        "transform_weights_for_mega_moe",
        lambda w1, w2, **options: transform(w1, (w2[0], w2[1] + 1), **options),
    )
    assert main(ONE_CPU_RANK) == 1
    assert "from the float64 reference" in capsys.readouterr().out


def test_the_bitwise_check_tells_zero_from_minus_zero():
    assert "first at [1]" in testing.describe_mismatch(torch.tensor([1.0, 0.0]), torch.tensor([1.0, -0.0]))


def test_skipped_checks_and_cpu_timings_are_marked(capsys):
    assert main([*ONE_CPU_RANK, "--num-correctness-tests", "0"]) == 0
    output = capsys.readouterr().out
    assert "SKIPPED" in output
    assert "not representative" in output


def test_a_model_sets_the_shape(capsys):
    assert (
        main(
            [
                "bench",
                "--device",
                "cpu",
                "--num-processes",
                "1",
                "--model",
                "granite-1b",
                "--num-tokens",
                "2",
                "--ncu-profile-only",
            ]
        )
        == 0
    )
    assert "32 experts, top-8, H 1024, I 512, 2 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--num-tokens", "25", "--num-tokens is 25; use an integer from 0 to 24"),
        ("--hidden", "100", "hidden is 100; use a multiple of 64"),
        ("--num-processes", "3", "num_experts is 8; use a multiple of 3"),
        ("--num-topk", "9", "--num-topk is 9"),
        ("--masked-ratio", "1.5", "--masked-ratio is 1.5"),
        ("--local-rank-idx", "1", "--local-rank-idx is 1"),
        ("--json", "no/such/folder.json", "name a file in a folder that exists"),
        ("--json", "/proc/results.json", "cannot be written"),
        ("--json", "x" * 300, "cannot be written"),
        ("--dump-profile-traces", "/dev/null/traces", "cannot be written"),
    ],
)
def test_bad_flags(flag, value, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*ONE_CPU_RANK, flag, value])
    assert message in capsys.readouterr().err
