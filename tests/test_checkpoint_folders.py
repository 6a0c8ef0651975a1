"""Folders as people have them, and the Hub."""

import json

import huggingface_hub
import pytest
import torch
from checkpoints import INDEX, tensors_of, write
from layers import Layer, assert_same_bits
from megamoe.checkpoint import Checkpoint, CheckpointError
from safetensors.torch import save_file
from writers import assert_loads_as, build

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
