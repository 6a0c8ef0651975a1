"""The order of the GEMM queue changes no result. A fault in it is a deadlock on few SMs, or an idle link."""

import ctypes
import random
from collections import defaultdict, namedtuple
from itertools import groupby

import pytest
import torch
from simulation import build_simulated

pytestmark = pytest.mark.slow

BLOCK_ROWS, TILE_ROWS = 128, 256
Item = namedtuple("Item", "is_up expert first_row num_rows first_block num_blocks")


@pytest.fixture(scope="module")
def list_items(tmp_path_factory):
    library = build_simulated("schedule", tmp_path_factory.mktemp("schedule"))
    items = torch.zeros(1 << 16, len(Item._fields), dtype=torch.int32)

    def run(counts, hidden, intermediate, shared_up_rows, ring_rows, workers):
        sizes = len(counts), hidden, intermediate, shared_up_rows, ring_rows, workers
        to = ctypes.c_void_p(items.data_ptr())
        count = library.list_items((ctypes.c_int * len(counts))(*counts), *sizes, to, len(items))
        assert count <= len(items)
        return [Item(*row) for row in items[:count].tolist()]

    return run


@pytest.mark.parametrize("ring_tiles", [1, 2, 3, 6, 12, 13, 34, 48, 1000])
@pytest.mark.parametrize("workers", [1, 7, 132])
def test_each_item_is_drawn_once_and_after_those_that_it_waits_for(list_items, ring_tiles, workers):
    ring_rows = ring_tiles * TILE_ROWS
    for seed in range(25):
        choose = random.Random(seed).choice
        counts = [choose([0, 1, 60, 255, 257, 1000, 2500]) for _ in range(choose([1, 5, 20]))]
        hidden, intermediate, shared_up_rows = choose([128, 896]), choose([64, 320, 1024]), choose([0, 0, 128, 1536])
        tickets, blocks = defaultdict(list), defaultdict(list)
        for ticket, item in enumerate(list_items(counts, hidden, intermediate, shared_up_rows, ring_rows, workers)):
            tile = item.expert, item.first_row, item.num_rows
            tickets[tile, item.is_up].append(ticket)
            blocks[tile, item.is_up] += range(item.first_block, item.first_block + item.num_blocks)

        tiles = {tile for tile, _ in tickets}
        assert sum(num_rows for _, _, num_rows in tiles) == sum(counts)
        for tile in tiles:
            expert, first_row, num_rows = tile
            up_rows = shared_up_rows if shared_up_rows and expert == 0 else 2 * intermediate
            assert sorted(blocks[tile, True]) == list(range(up_rows // BLOCK_ROWS))
            assert sorted(blocks[tile, False]) == list(range(hidden // BLOCK_ROWS))
            assert tickets[tile, True][-1] < tickets[tile, False][0], seed
            a_lap_ago = [other for other in tiles if other[1] < first_row + num_rows - ring_rows]
            assert all(tickets[other, False][-1] < tickets[tile, True][0] for other in a_lap_ago), seed


@pytest.mark.parametrize(("hidden", "intermediate"), [(7168, 3072), (4096, 2048), (4096, 1536)])
def test_once_results_flow_every_other_item_pushes_some(list_items, hidden, intermediate):
    items = list_items([1040] * 32, hidden, intermediate, 0, 34 * TILE_ROWS, 132)
    first, *later = [len(list(run)) for is_up, run in groupby(item.is_up for item in items) if is_up]
    assert first < len(items) / 10
    assert set(later) == {1}
