"""The backward pass's GEMMs alone, on tiles that are whole, partial and empty."""

import pytest
import torch
from layers import assert_same_bits
from megamoe import testing
from megamoe._runtime.devices import backend_for
from megamoe._training.experts import _multiply
from megamoe._training.rows import ExpertRows
from megamoe.staged import stage_tokens

BF16, COUNTS, MAX_ROWS = torch.bfloat16, [3, 0, 700, 64, 0, 130], 1024


def shuffled(experts, width, generator):
    """Rows in order, and as a dispatch might leave them. Those of no expert are NaN."""
    device = generator.device
    rows = torch.randn(MAX_ROWS, width, device=device, generator=generator).bfloat16()
    rows[experts.expert_of_row < 0] = torch.nan
    homes = torch.randperm(MAX_ROWS, device=device, generator=generator).int()
    ordered = experts.order(stage_tokens(rows, token_dtype=BF16), homes)
    return rows[ordered.places], ordered


def experts_with(counts, device):
    return ExpertRows(torch.tensor(counts, dtype=torch.int32, device=device), MAX_ROWS)


def weight_gradient(experts, outputs, inputs, out, num_sms):
    operands = experts.native(), outputs.native(), inputs.native()
    backend_for(out.device).weight_gradient(*operands, out.data_ptr(), out.dtype != BF16, num_sms)
    return out


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(256, 512), (192, 320), (64, 64)])
def test_a_weight_gradient(device, generator, n, k, dtype):
    experts, accumulates = experts_with(COUNTS, device), dtype != BF16
    (left, outputs), (right, inputs) = shuffled(experts, n, generator), shuffled(experts, k, generator)
    start = torch.full((len(COUNTS), n, k), 1 if accumulates else torch.nan, dtype=dtype, device=device)
    alone, spread = (weight_gradient(experts, outputs, inputs, start.clone(), num_sms) for num_sms in (1, 7))
    assert torch.equal(alone, spread)
    for expert, got in enumerate(alone):
        own = experts.expert_of_row == expert
        expected = left[own].double().T @ right[own].double() + accumulates
        assert testing.relative_error(got, expected) <= (1e-5 if accumulates else 2**-8)


def test_the_weight_gradient_of_a_failed_dispatch_is_nan(device, generator):
    experts = experts_with([-1, -1], device)
    rows, out = shuffled(experts, 64, generator)[1], torch.zeros(2, 64, 64, dtype=BF16, device=device)
    assert weight_gradient(experts, rows, rows, out, 3).isnan().all()


@pytest.mark.parametrize(("n", "k"), [(256, 512), (192, 320), (64, 64)])
def test_transposed_weights_give_the_bits_of_their_copy(device, generator, n, k):
    experts = experts_with(COUNTS, device)
    rows, own = shuffled(experts, k, generator)[1].staged, experts.expert_of_row >= 0
    weights = torch.randn(len(COUNTS), k, n, device=device, generator=generator).bfloat16()
    expected = _multiply(rows, weights.mT.contiguous(), experts, 5)
    assert_same_bits(_multiply(rows, weights, experts, 5, transposed=True)[own], expected[own])
