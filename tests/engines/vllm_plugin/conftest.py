"""The plug-in against vLLM's own classes, on the GPU if there is one. scripts/test_vllm.sh runs these."""

import functools

import pytest

pytest.register_assert_rewrite("in_process")

from in_process import SIZES, ranks  # noqa: E402
from serving.checkpoints import write_checkpoint  # noqa: E402


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with ranks(meeting_point=f"file://{tmp_path_factory.mktemp('vllm')}/store"):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Tests share these folders, and must not write to them."""

    @functools.cache
    def write(family, sizes=SIZES, seed=0):
        return write_checkpoint(tmp_path_factory.mktemp(family) / "model", family, sizes, seed)

    return write
