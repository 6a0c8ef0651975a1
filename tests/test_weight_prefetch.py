"""A prefetch changes no result, so only its addresses can show a fault."""

import ctypes

import pytest
import torch
from simulation import build_simulated

pytestmark = pytest.mark.slow

WORKERS = 1, 5, 6, 7, 114, 132, 148


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    library = build_simulated("prefetch", tmp_path_factory.mktemp("prefetch"))

    def list_chunks(num_bytes, is_shared, workers):
        starts, size = torch.zeros(workers * 1024, dtype=torch.int64), ctypes.c_uint32()
        weights, to = ctypes.c_void_p(1 << 40), ctypes.c_void_p(starts.data_ptr())
        count = library.list_chunks(weights, num_bytes, is_shared, workers, 200, to, ctypes.byref(size))
        return starts[:count], size.value

    return list_chunks


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("workers", WORKERS)
def test_chunks_are_aligned_and_lie_within_the_expert(chunks, workers, is_shared):
    for num_bytes in (128 * round(1.1**power) for power in range(170)):
        starts, size = chunks(num_bytes, is_shared, workers)
        assert ((starts >= 0) & (starts + size <= num_bytes) & (starts % 16 == 0)).all(), num_bytes
        assert len(starts) >= workers or num_bytes < 2 << 20


@pytest.mark.parametrize("workers", WORKERS)
def test_no_part_of_a_shared_expert_is_fetched_twice(chunks, workers):
    for num_bytes in (2 << 20, 2 * 2048 * 4096, 2 * 3072 * 7168):
        starts, size = chunks(num_bytes, True, workers)
        assert starts.sort().values.diff().min() >= size
