"""`route` on each back end. "simulated" runs the GPU's kernels on the CPU, which tests their logic but not a GPU."""

import functools
import shutil
from typing import NamedTuple

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import _native, reference
from megamoe._router.rule import SCORINGS
from routers import FORMS, ROOT, build_simulated_router, random_router


class Backend(NamedTuple):
    route: object  # It also returns the logits.
    device: torch.device


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return build_simulated_router(tmp_path_factory.mktemp("simulated"))


@pytest.fixture(
    params=["cpu", pytest.param("simulated", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def backend(request):
    if request.param == "simulated":
        return Backend(request.getfixturevalue("simulated"), torch.device("cpu"))
    return Backend(functools.partial(megamoe.route, return_logits=True), torch.device(request.param))


def assert_equal(outputs, others):
    for output, other in zip(outputs, others, strict=True):
        torch.testing.assert_close(output, other, rtol=0, atol=0)


def assert_like_float64(outputs, x, options):
    ids, weights, logits = outputs
    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
    exact = x.double() @ options["gate"].double().T + options.get("gate_bias", 0)
    torch.testing.assert_close(logits.double(), exact, rtol=0, atol=2e-5)
    expected_ids, expected_weights = reference.route(x, **options)
    same = (ids == expected_ids).all(1)
    assert (~same).sum() <= len(x) // 200  # FP32 cannot order the closest scores of a large batch.
    torch.testing.assert_close(weights[same].double(), expected_weights[same], rtol=5e-5, atol=0)


@pytest.mark.parametrize("gate_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_float64(backend, form, gate_dtype):
    x, options = random_router(form, 11, 576, backend.device, gate_dtype)
    assert_like_float64(backend.route(x, **options), x, options)


@pytest.mark.parametrize(
    ("experts", "tokens", "hidden", "gate_dtype", "parts"),
    [
        (70, 131, 2624, torch.bfloat16, 6),  # narrow tiles, with a block for each segment
        (70, 67, 1088, torch.float32, 3),
        (230, 67, 2624, torch.bfloat16, 6),  # medium tiles, likewise
        (454, 67, 1088, torch.float32, 3),
        (230, 131, 2624, torch.bfloat16, 6),  # on Hopper, wgmma
        (1930, 130, 2112, torch.bfloat16, 2),  # and for each span
        (1930, 130, 576, torch.float32, 2),
        (1930, 650, 576, torch.bfloat16, 1),  # wide tiles
    ],
)
def test_a_token_has_the_same_bits_in_any_batch(backend, experts, tokens, hidden, gate_dtype, parts):
    x, options = random_router((experts, ["selection_bias"], {"topk": 3}), tokens, hidden, backend.device, gate_dtype)
    assert _native.RouterSizes(tokens, hidden, experts, False).num_parts == parts
    whole = backend.route(x, **options)
    assert_like_float64(whole, x, options)
    for rows in (slice(tokens - 1, tokens), slice(5, 37)):
        assert_equal(backend.route(x[rows], **options), [output[rows] for output in whole])


@pytest.mark.parametrize("experts", [3, 4])  # Only an even number runs on wgmma.
def test_blocks_that_add_up_their_spans(device, experts):
    backend = Backend(functools.partial(megamoe.route, return_logits=True), device)
    test_a_token_has_the_same_bits_in_any_batch(backend, experts, 16300, 2112, torch.bfloat16, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("gate_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("form", "hidden"), [("v4", 7168), ("v3", 16384), ("qwen3", 4096), ("gpt-oss", 2880)])
def test_published_sizes_in_any_batch(gpu, form, hidden, gate_dtype):
    x, options = random_router(form, 16384, hidden, gpu, gate_dtype)
    whole = megamoe.route(x, **options, return_logits=True)
    assert_like_float64(whole, x, options)
    for tokens in (1, 32, 33, 128, 129, 512, 2048, 8192):
        assert_equal(megamoe.route(x[-tokens:], **options, return_logits=True), [each[-tokens:] for each in whole])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [3, 40])
def test_the_order_of_warps_and_lanes_changes_nothing(simulated, tokens):
    x, options = random_router("many groups", tokens, 1088, "cpu")
    assert_equal(simulated(x, **options, reversed=True), simulated(x, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("kernels/router/logits.cuh", "__syncthreads();", ""),
        ("kernels/router/logits.cuh", "<kStages - 2>", "<kStages - 1>"),
        ("kernels/router/logits.cuh", "lesser(row, num_rows - 1)", "row"),
        ("kernels/router.cu", "__syncthreads();", ""),
        ("router/selection.h", "== rule_.topk - 1", "== rule_.topk - 2"),
    ],
)
def test_the_simulation_catches_a_fault(tmp_path, file, right, wrong):
    path = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    route, (x, options) = build_simulated_router(tmp_path, tmp_path / "csrc"), random_router("v3", 3, 1088, "cpu")
    with pytest.raises(AssertionError):
        assert_like_float64(route(x, **options), x, options)


@pytest.mark.parametrize(("tokens", "experts", "hidden"), [(0, 8, 64), (1, 1, 64), (2, 2048, 64), (1, 3, 16384)])
def test_the_least_and_the_most(backend, tokens, experts, hidden):
    x, options = random_router((experts, [], {"topk": min(experts, 32)}), tokens, hidden, backend.device)
    assert_like_float64(backend.route(x, **options), x, options)


def route_logits(backend, logits, **options):
    """One token, whose logits are these."""
    gate = torch.zeros(len(logits), 64, device=backend.device)
    x, gate_bias = torch.ones_like(gate[:1]).bfloat16(), torch.tensor(logits, device=backend.device).float()
    if "selection_bias" in options:
        options["selection_bias"] = torch.tensor(options["selection_bias"], device=backend.device).float()
    ids, weights, _ = backend.route(x, gate, gate_bias=gate_bias, **options)
    return ids[0].tolist(), weights[0].tolist()


@pytest.mark.parametrize("scoring", SCORINGS)
def test_ties_go_to_the_lower_id(backend, scoring):
    assert route_logits(backend, [0] * 70, topk=4, scoring=scoring) == ([0, 1, 2, 3], [0.25] * 4)
    logits = [int(expert in (33, 64, 65, 2)) for expert in range(70)]
    assert route_logits(backend, logits, topk=5, scoring=scoring)[0] == [2, 33, 64, 65, 0]
    groups = {"num_groups": 35, "topk_groups": 2}
    assert route_logits(backend, logits, topk=4, scoring=scoring, **groups)[0] == [2, 64, 65, 3]


@pytest.mark.parametrize("topk", [1, 6, 32])
def test_the_best_experts_may_all_lie_in_a_few_columns(backend, topk):
    logits = [expert // 32 - 8 * (expert % 32) for expert in range(256)]
    expected = sorted(range(256), key=lambda expert: -logits[expert])[:topk]
    assert route_logits(backend, logits, topk=topk)[0] == expected


def test_a_group_counts_its_two_best_and_the_bias_only_for_the_choice(backend):
    options = {"topk": 2, "scoring": "sigmoid", "num_groups": 3, "topk_groups": 1, "scale": 3.0}
    bias = [9, 0, 0, 5, 5, -50, 4, 4, 4]  # The first group has the best one, and the last the best sum of all.
    assert route_logits(backend, [0] * 9, selection_bias=bias, **options) == ([3, 4], [1.5, 1.5])


@pytest.mark.parametrize("worst", [-9, -torch.inf])
def test_a_dropped_group_stays_out_when_the_kept_one_is_below_zero(backend, worst):
    bias = [worst, worst, -3, -2, worst, -1]
    ids, _ = route_logits(backend, [0] * 6, topk=2, selection_bias=bias, num_groups=3, topk_groups=1)
    assert ids == [3, 2]
    ids, _ = route_logits(backend, [0] * 6, topk=4, selection_bias=bias, num_groups=3, topk_groups=2)
    assert ids == ([5, 3, 2, 4] if worst == -9 else [3, 2, 0, 1])


@pytest.mark.parametrize(
    ("scoring", "logits", "weights"),
    [
        ("softmax", [1e30, -1e30, 1e30], [0.5, 0.5]),
        ("sigmoid", [-60, -200, -60], [0.5, 0.5]),
        ("sigmoid", [-200, -300, -400], [0, 0]),
        ("sqrtsoftplus", [900, 0, 100], [0.75, 0.25]),
        ("sqrtsoftplus", [-200, -300, -400], [0, 0]),
    ],
)
def test_extreme_logits_give_finite_weights(backend, scoring, logits, weights):
    assert route_logits(backend, logits, topk=2, scoring=scoring)[1] == weights


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("form", ["qwen1.5", "v3", "v4", "odd groups"])
def test_a_token_that_is_not_finite_gets_valid_ids_and_harms_no_other(backend, form, value):
    x, options = random_router(form, 5, 64, backend.device)
    healthy = backend.route(x, **options)
    x[2, 7] = value
    ids, weights, _ = outputs = backend.route(x, **options)
    assert_equal([output[[0, 1, 3, 4]] for output in outputs], [output[[0, 1, 3, 4]] for output in healthy])
    assert len(set(ids[2].tolist()) & set(range(len(options["gate"])))) == options["topk"]
    assert weights[2].isnan().all() or value == value


@pytest.mark.parametrize("name", ["gate", "gate_bias", "selection_bias"])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_in_the_router_shows_in_every_token(backend, scoring, name):
    rule = {"topk": 2, "scoring": scoring, "num_groups": 4, "topk_groups": 1, "renormalize": False}
    x, options = random_router((40, ["gate_bias", "selection_bias"], rule), 4, 64, backend.device)
    options[name][37] = torch.nan
    assert backend.route(x, **options)[1].isnan().any(1).all()


def test_padding_gets_no_experts(backend):
    x, options = random_router("v3", 4, 64, backend.device)
    plain, is_padding = backend.route(x, **options), torch.tensor([False, True, False, True], device=backend.device)
    x[1] = torch.nan
    outputs = backend.route(x, **options, is_padding=is_padding)
    assert_equal([output[::2] for output in outputs], [output[::2] for output in plain])
    assert [output[1::2].unique().tolist() for output in outputs] == [[-1], [0], [0]]


def test_other_dtypes_and_strides_give_the_bits_of_their_values(device):
    x, options = random_router("every expert", 9, 128, device, torch.float16)
    options |= {"gate_bias": options["gate_bias"].bfloat16(), "selection_bias": options["selection_bias"].double()}
    as_floats = {name: value.float() if torch.is_tensor(value) else value for name, value in options.items()}
    options["gate"] = options["gate"].T.contiguous().T
    misaligned = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    assert_equal(megamoe.route(misaligned, **options), megamoe.route(x, **as_floats))


def test_an_fp32_copy_of_a_bf16_gate_gives_the_same_bits(device):
    x, options = random_router("v3", 40, 1088, device, torch.bfloat16)
    assert_equal(megamoe.route(x, **options | {"gate": options["gate"].float()}), megamoe.route(x, **options))


@pytest.mark.parametrize("form", ["qwen3", "v3", "v4"])
def test_the_scores_are_those_behind_the_weights(device, form):
    x, options = random_router(form, 6, 64, device)
    options |= {"renormalize": False, "scale": 1}
    ids, weights, scores, logits = megamoe.route(x, **options, return_scores=True, return_logits=True)
    torch.testing.assert_close(scores.gather(1, ids), weights)
    assert_equal(
        [scores, logits], [megamoe.route(x, **options, **{f"return_{name}": True})[2] for name in ("scores", "logits")]
    )


def test_the_whole_block_has_the_same_bits_in_any_batch(device):
    layer = Layer(device)
    x, options = random_router((layer.experts, [], {"topk": layer.topk}), 70, layer.hidden, device)
    with layer.buffer(70) as buffer:

        def block(tokens):
            return layer.call((tokens, *megamoe.route(tokens, **options)), buffer)

        assert_same_bits(torch.cat([block(tokens) for tokens in x.split([1, 29, 40])]), block(x))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 64)}, TypeError, "x has dtype torch.float32; convert it to torch.bfloat16"),
        ({"x": torch.zeros(1, 3, 64).bfloat16()}, ValueError, r"x has shape \[1, 3, 64\]"),
        ({"x": torch.zeros(3, 80).bfloat16(), "gate": torch.zeros(8, 80)}, ValueError, "H of x is 80; use a multiple"),
        ({"gate": torch.zeros(64, 8)}, ValueError, r"gate has shape \[64, 8\]; pass a tensor of shape \[experts, 64\]"),
        ({"gate": torch.nn.Linear(64, 8)}, TypeError, "gate is a Linear; pass a torch.Tensor"),
        ({"gate": torch.zeros(8, 64, device="meta")}, ValueError, "gate is on meta but the call runs on cpu"),
        ({"gate": torch.zeros(2049, 64)}, ValueError, "the number of experts in gate is 2049"),
        ({"gate_bias": torch.zeros(7)}, ValueError, r"gate_bias has shape \[7\]"),
        ({"selection_bias": torch.zeros(1, 8)}, ValueError, r"selection_bias has shape \[1, 8\]"),
        ({"is_padding": torch.zeros(3)}, TypeError, "is_padding has dtype torch.float32"),
        ({"topk": 9}, ValueError, "topk is 9; use an integer from 1 to 8"),
        ({"topk": True}, ValueError, "topk is True"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'; use 'softmax' or 'sigmoid' or 'sqrtsoftplus'"),
        ({"num_groups": 3}, ValueError, "num_groups is 3; use a divisor of the gate's 8 experts"),
        ({"num_groups": 8}, ValueError, "num_groups is 8; use an integer from 1 to 4"),
        ({"topk_groups": 2}, ValueError, "topk_groups is 2; use an integer from 1 to 1"),
        ({"num_groups": 4, "topk": 3}, ValueError, "topk is 3, but topk_groups=1 of 4 groups hold 2 experts"),
        ({"renormalize": "no"}, ValueError, "renormalize is 'no'; use True or False"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message, learns):
    arguments = {"x": torch.zeros(3, 64).bfloat16(), "gate": torch.zeros(8, 64), "topk": 2} | change
    arguments["x"].requires_grad_(learns)
    with pytest.raises(error, match=message):
        megamoe.route(**arguments)
