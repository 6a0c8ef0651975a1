"""Folders as people have them, the Hub, and the memory that loading takes."""

import json
import os
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from checkpoints import INDEX, tensors_of, write
from layers import Layer, assert_same_bits
from megamoe.checkpoint import Checkpoint, CheckpointError
from safetensors.torch import save_file
from serving.compressed import FORMATS
from writers import assert_loads_as, build, edit_config

CPU = torch.device("cpu")
LAYER, COMMIT = "layers.10.ffn", "0123456789" * 4


@pytest.fixture(scope="module")
def old():
    return Layer(CPU, seed=1)


@pytest.fixture(scope="module")
def new():
    return Layer(CPU, seed=2)


def assert_holds(path, layer, **options):
    assert_same_bits(Checkpoint(path, **options).read_experts(LAYER, range(8), "cpu").l2_weights[0], layer.l2[0])


def test_a_new_save_beside_an_old_one(old, new, tmp_path):
    write(tmp_path, tensors_of([old] * 2))
    write(tmp_path, tensors_of([new] * 2), sharded=False)
    with pytest.warns(UserWarning, match=f"two saves, model.safetensors and {INDEX}"):
        assert_holds(tmp_path, new)
    assert_holds(tmp_path / INDEX, old)


def test_old_shards_beside_a_new_index(old, new, tmp_path):
    save_file(
        {name: each.clone() for name, each in tensors_of([old] * 2).items()}, tmp_path / "model-1-of-1.safetensors"
    )
    write(tmp_path, tensors_of([new] * 2))
    (tmp_path / "consolidated.safetensors.index.json").write_text("{}")
    assert_holds(tmp_path, new)
    assert_holds(tmp_path / "model-1-of-1.safetensors", old)


@pytest.mark.parametrize("has_index", [True, False])
def test_companions_of_macos_and_stray_tensors(new, tmp_path, has_index):
    strays = ("vision.experts.count", f"{LAYER}.experts.3.w1.input_scale", f"{LAYER}.experts.e_score_correction_bias")
    write(tmp_path, tensors_of([new] * 2) | dict.fromkeys(strays, torch.ones(1)))
    if not has_index:
        (tmp_path / INDEX).unlink()
    for file in list(tmp_path.iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert Checkpoint(tmp_path).layers == ["layers.2.ffn", LAYER]
    assert_holds(tmp_path, new)


@pytest.mark.parametrize("last", ["is the count", "is one less"])
def test_shards_that_count_from_0(tmp_path, last):
    model = build("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="600KB")
    (tmp_path / INDEX).unlink()
    files = sorted(tmp_path.glob("*.safetensors"))
    count = len(files) - (last == "is the count")
    files = [file.rename(tmp_path / f"model-{n:05}-of-{count:05}.safetensors") for n, file in enumerate(files)]
    assert_loads_as(files[1], model, "bf16")
    for file in files:
        hidden = file.rename(tmp_path / "hidden")
        if b".experts." in hidden.read_bytes():
            with pytest.raises(CheckpointError):
                assert_loads_as(tmp_path, model, "bf16")
        hidden.rename(file)


@pytest.mark.parametrize("place", ["../rest.safetensors", "a/../../rest.safetensors", "/rest.safetensors"])
def test_an_index_that_points_outside(new, tmp_path, place):
    index = write(tmp_path, tensors_of([new] * 2)) / INDEX
    index.write_text(index.read_text().replace('"rest.safetensors"', json.dumps(place)))
    with pytest.raises(CheckpointError, match=f"names {place}, which is outside its folder"):
        Checkpoint(tmp_path)


@pytest.fixture
def cached(new, tmp_path, monkeypatch):
    """The Hub's cache, with the repository maker/model in it."""
    repository = tmp_path / "models--maker--model"
    snapshot, blobs = repository / "snapshots" / COMMIT, repository / "blobs"
    for folder in (snapshot, blobs, repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    for number, file in enumerate(list(write(snapshot, tensors_of([new] * 2)).iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_the_hubs_cache_and_ids(cached, new):
    for path in (cached, cached / INDEX, "maker/model"):
        assert_holds(path, new)
    assert_holds("maker/model", new, revision=COMMIT)
    with pytest.raises(FileNotFoundError, match="maker/other, which does not exist here, and the Hugging Face Hub"):
        Checkpoint("maker/other")
    with pytest.raises(ValueError, match="revision is 'main', but"):
        Checkpoint(cached, revision="main")


def test_a_rank_downloads_only_its_own_files(cached, tmp_path, monkeypatch):
    local = tmp_path / COMMIT
    local.mkdir()

    def download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in cached.glob(pattern)):
            (local / file.name).write_bytes(file.read_bytes())
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Checkpoint("maker/model").read_experts(LAYER, range(4, 8), "cpu")
    assert sorted(file.stem for file in local.glob("*.safetensors")) == ["1-False", "1-True"]


MEASURE = """
import pathlib, re, sys
from megamoe._runtime.checks import parts_of
from megamoe.checkpoint import Checkpoint
def kilobytes(key):
    return int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
checkpoint = Checkpoint(sys.argv[1])
checkpoint.read_experts("layers.0.ffn", [0], "cpu")
before = kilobytes("VmRSS")
packed = checkpoint.read_experts("layers.0.ffn", range(checkpoint.sizes().num_experts // 2), "cpu")
print(1024 * (kilobytes("VmHWM") - before) - sum(part.nbytes for each in packed[:2] for part in parts_of(each)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_stacked", [False, True])
def test_memory_beyond_the_packed_weights_does_not_grow_with_the_checkpoint(tmp_path, is_stacked):
    matrix, beyond = torch.ones(1024, 2048, dtype=torch.bfloat16), []
    for experts in (4, 40):
        stems = {"w1": matrix, "w3": matrix, "w2": matrix.T}
        if is_stacked:
            tensors = {f"layers.0.ffn.experts.{stem}": each.repeat(experts, 1, 1) for stem, each in stems.items()}
        else:
            tensors = {
                f"layers.0.ffn.experts.{e}.{stem}.weight": each.contiguous().clone()
                for e in range(experts)
                for stem, each in stems.items()
            }
        save_file(tensors, tmp_path / "model.safetensors")
        done = subprocess.run([sys.executable, "-c", MEASURE, tmp_path], capture_output=True, check=True)
        beyond.append(int(done.stdout) / matrix.nbytes)
    print(f"Beyond the packed weights, in projections: {beyond}")
    assert max(beyond) < 2.1  # Linux maps a file in runs of up to 2 MiB, on both sides of a projection.


@pytest.mark.slow
@pytest.mark.parametrize("encoding", FORMATS)
def test_memory_beyond_the_packed_weights_of_quantized_experts(tmp_path, encoding):
    """The allocator is told to return what is freed, or it would keep a few projections more in some runs."""
    matrix, form = torch.ones(2048, 7168, dtype=torch.bfloat16), FORMATS[encoding]
    parts = form.store({"w1": matrix, "w3": matrix}) | form.store({"w2": matrix.T.contiguous()})
    tensors = {f"layers.0.ffn.experts.{e}.{name}": each.clone() for e in range(40) for name, each in parts.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=form.config())
    command, environment = [sys.executable, "-c", MEASURE, tmp_path], os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run(command, capture_output=True, check=True, env=environment)
    (tmp_path / "model.safetensors").unlink()
    beyond = 3 * int(done.stdout) / sum(each.nbytes for each in parts.values())
    print(f"Beyond the packed weights, in stored projections: {beyond:.2f}")
    assert beyond < 1.6  # Linux maps up to 2 MiB more on each side of a tensor, and this one may have 8.
