"""The manual's snippets, the example and the benchmarks run as written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch
from layers import Layer
from safetensors.torch import save_file

ROOT = Path(__file__).parents[1]


def run(script, *arguments):
    return subprocess.run([sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True)


def test_the_api_snippets():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert len(snippets) == 3
    exec("\n".join(snippets), {})


def test_the_example_on_a_saved_layer(device, tmp_path):
    layer = Layer(torch.device("cpu"))
    weights = dict(zip(["w1_codes", "w1_scales", "w2_codes", "w2_scales"], (*layer.w1, *layer.w2), strict=True))
    save_file(layer.inputs(21)._asdict() | weights, tmp_path / "layer.safetensors")
    result = run("examples/granite_layer.py", "--layer-file", tmp_path / "layer.safetensors", "--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("same bits") == 6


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
        "--output",
        tmp_path / "sweep.json",
    ]
    result = run("benchmarks/sweep.py", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "NOT FOUND: vllm-mxfp4" in result.stdout
    rows = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert [row["routing"] for row in rows] == ["uniform", "zipf", "hot"]
    assert all(set(row["us"]) == {"fused", "fused-bf16-in", "unfused", "pytorch-bf16"} for row in rows)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert "sweep.json exists" in run("benchmarks/sweep.py", *flags).stderr


def test_the_sweep_does_not_time_a_wrong_contender(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cases import Experts
    from sweep import measure

    batch = Experts("granite-1b", torch.device("cpu")).batch(2)
    row = measure(batch, {"identity": lambda batch: lambda: batch.x}, repeats=1)
    assert row["us"] == {}
    assert row["not_timed"]["identity"].startswith("WRONG")
