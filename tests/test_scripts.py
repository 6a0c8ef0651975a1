"""The manual's snippets, the examples and the benchmarks run as written."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import megamoe
import pytest
import torch
import torch.distributed as dist
from checkpoints import tensors_of, write
from layers import Layer
from models import build, save_with_tokenizer
from processes import exit_codes
from routers import random_router
from safetensors.torch import save_file

ROOT = Path(__file__).parents[1]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(script, *arguments):
    return subprocess.run([sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True)


def snippets_of(page, count, only=None):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert len(snippets) == count
    return "\n".join(snippets) if only is None else snippets[only]


@pytest.fixture
def default_device(device, monkeypatch):
    """The snippets take the GPU if there is one."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")


@pytest.mark.parametrize(
    ("page", "count"), [("../README.md", 1), ("api.md", 3), ("encodings.md", 1), ("router.md", 1), ("deep_gemm.md", 1)]
)
def test_the_snippets(default_device, page, count):
    exec(snippets_of(page, count), {})


def save_and_load_as_documented(rank, folder):
    layer = Layer(torch.device("cpu"))
    model = layer.module(layer.buffer(4, dist.group.WORLD))
    exec(snippets_of("pytorch.md", 1), {"folder": folder / "saved", "megamoe": megamoe, "model": model})
    inputs = layer.inputs(4)
    assert torch.equal(model(*inputs), layer.expected(inputs))


@pytest.mark.slow
def test_the_distributed_checkpoint_snippet(tmp_path):
    assert exit_codes(save_and_load_as_documented, 2, tmp_path, tmp_path) == [0, 0]


def follow_the_engine_guide(rank, folder):
    torch.manual_seed(rank)
    exec(snippets_of("own_engine.md", 4), {"folder": folder, "group": dist.group.WORLD})


@pytest.mark.slow
def test_the_engine_guide_on_two_ranks(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write(tmp_path, tensors_of([Layer(torch.device("cpu"))] * 2), config={"num_experts_per_tok": 2})
    assert exit_codes(follow_the_engine_guide, 2, tmp_path, tmp_path) == [0, 0]


def test_the_transformers_guide(default_device, tmp_path, capsys):
    code = snippets_of("transformers.md", 2, only=0)
    assert GRANITE in code
    exec(code.replace(GRANITE, str(save_with_tokenizer(tmp_path))), {})
    assert capsys.readouterr().out.startswith("The sky is ")


def test_the_guide_to_the_trainer(default_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = torch.arange(3, 20)
    exec(snippets_of("transformers.md", 2, only=1), {"model": build(), "dataset": [{"input_ids": ids, "labels": ids}]})
    assert (tmp_path / "run/checkpoint-3/optimizer_experts_0_of_1.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["bf16", "mxfp4"])
def test_the_generating_example(device, tmp_path, encoding):
    flags = ["--model", save_with_tokenizer(tmp_path), "--device", device.type, "--max-new-tokens", 5, "--compare"]
    result = run("examples/granite_generate.py", *flags, "--encoding", encoding)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(result.stdout.splitlines()[0].split()) == 5 and "Perplexity" in result.stdout


@pytest.mark.slow
def test_the_rebalancing_example(device):
    result = run("examples/rebalance.py", "--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    before, after = map(float, re.findall(r"busiest ([\d.]+)x", result.stdout))
    assert before > 2 and after < 1.1 and "same bits" in result.stdout


@pytest.mark.slow
def test_the_fine_tuning_example(device):
    result = run("examples/fine_tune.py", "--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    first, *_, last = map(float, re.findall(r": loss ([\d.]+)", result.stdout))
    assert last < first / 2 and "same bits" in result.stdout


@pytest.mark.slow
def test_the_training_benchmark(device):
    flags = f"--device {device.type} --sizes 512 256 4 2 --tokens 128 --repeats 1"
    result = run("benchmarks/training.py", *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr
    kept, kept_by_pytorch = map(float, result.stdout.splitlines()[-1].split()[4:6])
    assert kept < kept_by_pytorch


def follow_the_training_guide(rank, folder):
    torch.manual_seed(rank)
    exec(snippets_of("training.md", 3), {"folder": folder / "saved"})


@pytest.mark.slow
def test_the_training_guide_on_two_ranks(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert exit_codes(follow_the_training_guide, 2, tmp_path, tmp_path) == [0, 0]


@pytest.mark.slow
def test_the_example_on_a_saved_layer(device, tmp_path):
    layer = Layer(torch.device("cpu"))
    weights = dict(zip(["w1_codes", "w1_scales", "w2_codes", "w2_scales"], (*layer.w1, *layer.w2), strict=True))
    save_file(layer.inputs(21)._asdict() | weights, tmp_path / "layer.safetensors")
    result = run("examples/granite_layer.py", "--layer-file", tmp_path / "layer.safetensors", "--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("same bits") == 6


@pytest.mark.slow
def test_the_sweep_names_missing_peers_and_writes_json_and_a_plot(tmp_path):
    flags = [
        "--device",
        "cpu",
        "--models",
        "granite-1b",
        "--tokens",
        3,
        "--repeats",
        1,
        "--rounds",
        1,
        "--sustain",
        0.1,
        "--output",
        tmp_path / "sweep.json",
    ]
    result = run("benchmarks/sweep.py", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "NOT FOUND: vllm-mxfp4" in result.stdout and "NOT FOUND: flashinfer-mxfp4" in result.stdout
    rows, [sustained] = map(json.loads((tmp_path / "sweep.json").read_text()).get, ("rows", "sustained"))
    assert f"at 3 tokens: {sustained['tflops']:.4g} TFLOPS" in result.stdout and sustained["dense_tflops"] > 0
    assert [row["routing"] for row in rows] == ["uniform", "zipf", "hot"]
    assert all(
        set(row["us"]) == {"fused", "fused-bf16-in", "fused-block-fp8", "unfused", "pytorch-bf16"} for row in rows
    )
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "sweep.json exists" in run("benchmarks/sweep.py", *flags).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "encoding"), [("published", "bf16"), ("nvfp4", "nvfp4"), ("row_fp8", "row_fp8")])
def test_the_sweep_takes_other_encodings(tmp_path, weights, encoding):
    flags = f"--device cpu --models granite-1b --tokens 2 --repeats 1 --rounds 1 --routings hot --weights {weights}"
    flags += " --sustain 0.1"
    result = run("benchmarks/sweep.py", *flags.split(), "--output", tmp_path / "sweep.json")
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert row["weights"] == encoding and {"fused-bf16-in", "unfused"} <= set(row["us"])


def test_the_sweep_does_not_time_a_wrong_contender(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cases import Experts
    from sweep import measure

    batch = Experts("granite-1b", torch.device("cpu")).batch(2)
    row = measure(batch, {"identity": lambda batch: lambda: batch.x}, repeats=1, rounds=1)
    assert row["us"] == {}
    assert row["not_timed"]["identity"].startswith("WRONG")


def test_the_sweep_alternates_who_goes_first(monkeypatch):
    from sweep import time_in_turns

    order, times = [], iter([1.0, 20.0, 10.0, 3.0])
    monkeypatch.setattr(megamoe.testing, "time_us", lambda call, *_: (order.append(call), next(times))[1])
    assert time_in_turns(mock.Mock(), {"a": "first", "b": "second"}, repeats=1, rounds=2) == {"a": 2.0, "b": 15.0}
    assert order == ["first", "second", "second", "first"]


@pytest.mark.slow
def test_the_routers_benchmark(device):
    result = run("benchmarks/router.py", "--device", device.type, "--models", "v3", "--tokens", 2, "--repeats", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    model, tokens, ours, gemm, _, ratio = result.stdout.splitlines()[-1].split()
    assert (model, tokens, float(ratio)) == ("v3", "2", pytest.approx(float(ours) / float(gemm), rel=0.03))


def test_the_routers_peer_computes_the_same():
    from router import in_pytorch

    x, options = random_router("v3", 20, 64, "cpu", torch.float32)
    for theirs, ours in zip(in_pytorch(x.float(), **options), megamoe.route(x, **options), strict=True):
        torch.testing.assert_close(theirs, ours)
