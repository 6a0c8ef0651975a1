"""The plug-in against SGLang's own models, loaders and hook registry. scripts/test_sglang.sh runs these."""

import functools

import pytest
from serving.checkpoints import FAMILIES, write_checkpoint
from sglang_on_cpu import SIZES, start
from writers import build


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    start(f"file://{tmp_path_factory.mktemp('sglang')}/store")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Tests share these folders, and must not write to them. A family of transformers' gets BF16 experts."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family) / "model"
        if family in FAMILIES:
            return write_checkpoint(folder, family, SIZES)
        build(family, num_hidden_layers=1).save_pretrained(folder)
        return folder

    return write
