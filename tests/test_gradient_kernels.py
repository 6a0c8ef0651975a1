"""The backward pass's GPU kernels, in a simulation on the CPU."""

import ctypes
import shutil

import pytest
import torch
from megamoe import testing
from megamoe._call.activation import Activation
from megamoe._training.experts import ExpertGradients, ExpertWeights, _multiply
from megamoe._training.rows import ExpertRows
from megamoe.staged import StagedTokens, stage_tokens
from simulation import ROOT, build_simulated

pytestmark = pytest.mark.slow

CPU, BF16, MAX_ROWS = torch.device("cpu"), torch.bfloat16, 256


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_simulated("training", tmp_path_factory.mktemp("simulated"))


def call(function, experts, *arguments):
    arguments = experts._first_rows, experts.counts, len(experts.counts), MAX_ROWS, *arguments
    function.restype = ctypes.c_char_p
    assert not function(*(ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments))


def shuffled(experts, width):
    """Rows in order, and as a dispatch might leave them. Those of no expert are NaN."""
    rows = torch.randn(MAX_ROWS, width).bfloat16()
    rows[experts.expert_of_row < 0] = torch.nan
    ordered = experts.order(stage_tokens(rows, token_dtype=BF16), torch.randperm(MAX_ROWS).int())
    return rows[ordered.places], ordered


def check_weight_gradient(library, n, k, accumulates, in_reverse):
    torch.manual_seed(0)
    experts = ExpertRows(torch.tensor([3, 0, 170, 32], dtype=torch.int32), MAX_ROWS)
    (left, outputs), (right, inputs) = shuffled(experts, n), shuffled(experts, k)
    out = torch.ones(4, n, k) if accumulates else torch.full((4, n, k), torch.nan, dtype=BF16)
    operands = outputs.staged.codes, outputs.places, n, inputs.staged.codes, inputs.places, k
    call(library.weight_gradient, experts, *operands, out, accumulates, in_reverse)
    for expert in range(4):
        own = experts.expert_of_row == expert
        expected = left[own].double().T @ right[own].double() + accumulates
        assert testing.relative_error(out[expert], expected) <= (1e-6 if accumulates else 2**-8)


@pytest.mark.parametrize(("n", "k", "accumulates"), [(128, 256, False), (192, 320, True), (64, 64, False)])
@pytest.mark.parametrize("in_reverse", [False, True])
def test_simulated_weight_gradient(library, n, k, accumulates, in_reverse):
    check_weight_gradient(library, n, k, accumulates, in_reverse)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("__syncthreads();", ""), ("await_copies<kStages - 2>", "await_copies<kStages - 1>"), ("places.exists)", "true)")],
)
def test_simulated_faults_are_caught(tmp_path, right, wrong):
    file = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / "kernels/training/portable_gradient.cuh"
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, wrong))
    with pytest.raises(AssertionError):
        check_weight_gradient(build_simulated("training", tmp_path, tmp_path / "csrc"), 128, 256, False, False)


def test_simulated_weight_gradient_of_a_failed_dispatch_is_nan(library):
    experts = ExpertRows(torch.tensor([-1, -1], dtype=torch.int32), MAX_ROWS)
    rows, out = shuffled(experts, 64)[1], torch.zeros(2, 64, 64, dtype=BF16)
    call(library.weight_gradient, experts, *[rows.staged.codes, rows.places, 64] * 2, out, False, False)
    assert out.isnan().all()


def test_simulated_activation_gradient_is_that_of_the_cpu(library):
    torch.manual_seed(0)
    experts, hidden, width = ExpertRows(torch.tensor([3, 0, 21], dtype=torch.int32), MAX_ROWS), 64, 320
    l1, l2 = (torch.randn(3, *shape).bfloat16() / 4 for shape in ((2 * width, hidden), (hidden, width)))
    x, of_y, weights = shuffled(experts, hidden)[1], shuffled(experts, hidden)[1], torch.rand(MAX_ROWS)
    on_cpu = ExpertGradients(ExpertWeights(l1, l2), set(), Activation(clamp=2.0).native())
    *expected, expected_sums = on_cpu._through_activation(experts, x, weights, of_y, 1)

    z, of_h = _multiply(x.staged, l1, experts, 1), _multiply(of_y.staged, l2, experts, 1, transposed=True)
    of_z, h = (StagedTokens.empty(MAX_ROWS, each, CPU, BF16) for each in (2 * width, width))
    sums, own = torch.zeros(MAX_ROWS), experts.expert_of_row >= 0
    inputs = experts.expert_of_row, width, z, x.staged.codes, x.places, hidden, l1, weights, of_h, of_y.places
    call(library.activation_gradient, experts, *inputs, h.codes, of_z.codes, sums)
    for got, wanted in zip((of_z, h), expected, strict=True):
        assert torch.equal(got.to_rows()[0][own], wanted.staged.to_rows()[0][own])
    assert testing.relative_error(sums[own], expected_sums[own]) <= 1e-5
