"""The benchmarks that stand in for links and for several ranks."""

import links
import pytest
import round_trips
import torch
from cases import Experts
from megamoe.bench.models import Model

SMALL = Model(hidden=256, intermediate_hidden=128, num_experts=32, num_topk=2)


@pytest.mark.parametrize("measure", [links.overlap, links.pushes])
def test_the_slow_link_carries_the_data(device, capsys, measure):
    """Each exits unless host memory was used, and held the right bytes."""
    measure(Experts("small", device, SMALL), tokens=20)
    assert "of the shorter" in capsys.readouterr().out


@pytest.mark.gpu
def test_two_ranks_finish_a_call_through_host_memory(gpu, capsys):
    """It exits unless every flag arrived, and the results crossed the link."""
    round_trips.round_trips(Experts("small", gpu, SMALL))
    assert capsys.readouterr().out.count("us a trip") == 2


def test_the_heaviest_rank_has_more_than_the_mean():
    share = Experts("small", torch.device("cpu"), SMALL)
    batches = links.heaviest_batches(share, num_ranks=8, tokens=16)
    assert 16 * SMALL.num_topk < max((batch.topk_idx >= 0).sum() for batch in batches) < 32 * SMALL.num_topk
    assert all(batch.topk_idx.shape == batch.topk_weights.shape for batch in batches)
    assert all(batch.topk_idx.max() == share.count - 1 for batch in batches)
