"""The backward pass of `moe`."""

from unittest import mock

import megamoe
import pytest
import torch
import torch.distributed as dist
from gradients import OWN_EXPERTS, Problem, joined
from layers import Layer, assert_same_bits
from megamoe import unfused
from megamoe._training.experts import ExpertGradients
from megamoe.bench.models import Storage, Variant
from megamoe.transports import config
from processes import exit_codes
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

CPU = torch.device("cpu")
EVERYTHING = {"variant": Variant(activation_clamp=3.0, biases=True), "shared": True}
VARIANTS = {
    "plain": Variant(activation_clamp=None),
    "clamp": Variant(activation_clamp=1.0),
    "a clamp that BF16 cannot hold": Variant(activation_clamp=2.01),
    "gpt-oss": Variant("swiglu", 7.0, 1.702, 1.0),
    "swiglustep": Variant("swiglustep", 1.5),
    "situ": Variant("situ", None, 2.0, 3.0),
    "situ with up left alone": Variant("situ", None, 1.5),
    "geglu": Variant("geglu", None),
    "relu2": Variant("relu2", None),
}


def assert_equal(got, expected, names=None):
    assert not [name for name in names or expected if not torch.equal(got[name], expected[name])]


def alone(problem, batch, **options):
    with problem.buffer(len(batch["x"])) as buffer:
        return problem.gradients(batch, buffer, **options)


def on_ranks(problem, batches, **options):
    with problem.ranks(len(batches), max(len(each["x"]) for each in batches), **options) as ranks:
        return ranks.run(lambda buffer: problem.gradients(batches[buffer.rank], buffer))


@pytest.mark.parametrize("has_extras", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_activation_is_close_to_float64(device, name, has_extras):
    problem = Problem(device, VARIANTS[name]._replace(biases=has_extras), has_extras, hidden=320, intermediate=192)
    batch = problem.batch(70)
    got = alone(problem, batch)
    assert len(got) == (10 if has_extras else 5)
    problem.assert_close([got], [batch])


@pytest.mark.parametrize("sizes", [{"hidden": 64, "topk": 32, "experts": 32}, {"hidden": 64, "intermediate": 16384}])
def test_at_the_limits(device, sizes):
    problem = Problem(device, **sizes)
    batch = problem.batch(5)
    problem.assert_close([alone(problem, batch)], [batch])


@pytest.mark.parametrize(("counts", "per_node"), [([30, 9], None), ([0, 30, 1, 17], None), ([30, 0, 5, 17], 2)])
def test_ranks_give_the_bits_of_one(counts, per_node):
    problem = Problem(CPU, **EVERYTHING)
    batches = [problem.batch(count) for count in counts]
    got, whole = on_ranks(problem, batches, ranks_per_node=per_node, num_sms=3), joined(batches)
    problem.assert_close(got, batches)
    assert_equal(joined(got), alone(problem, whole), ("y", "x", "topk_weights", "shared_gate", *OWN_EXPERTS))
    assert_same_bits(joined(got)["y"], alone_in_inference(problem, whole))


def alone_in_inference(problem, batch):
    with problem.buffer(len(batch["x"])) as buffer, torch.inference_mode():
        return megamoe.moe(**problem.leaves(batch, buffer), buffer=buffer, **problem.activation)


def test_the_bits_do_not_depend_on_the_order_that_a_dispatch_leaves(device):
    problem = Problem(device, experts=2, hidden=64, intermediate=64)
    batch = problem.batch(3000)
    with problem.buffer(3000, num_sms=1) as one, problem.buffer(3000, num_sms=7) as several:
        expected = problem.gradients(batch, one)
        for _ in range(3):
            assert_equal(problem.gradients(batch, several), expected)


@pytest.mark.parametrize(("counts", "per_node"), [([50], None), ([50, 3], None), ([50, 0, 20, 33], 2)])
def test_a_pass_that_needs_chunks(monkeypatch, counts, per_node):
    problem = Problem(CPU, **EVERYTHING)
    batches = [problem.batch(count) for count in counts]
    whole = on_ranks(problem, batches)
    monkeypatch.setattr(config, "BACKWARD_BYTES", 100_000)
    with mock.patch.object(ExpertGradients, "run", autospec=True, side_effect=ExpertGradients.run) as run:
        got = on_ranks(problem, batches, ranks_per_node=per_node)
    assert run.call_count >= 4 * len(counts)
    problem.assert_close(got, batches)
    assert_equal(joined(got), joined(whole), ("x", "topk_weights"))


def test_unused_slots_and_idle_experts_get_zeros_and_a_repeated_id_counts_twice(device):
    problem = Problem(device, Variant(biases=True), topk=3)
    batch = problem.batch(9)
    batch["topk_idx"][:] = torch.tensor([1, 8, 1])
    batch["topk_idx"][0], batch["topk_weights"][:, 1] = -1, torch.nan
    got = alone(problem, batch)
    problem.assert_close([got], [batch])
    idle = [got[name][[0, *range(2, 8)]] for name in OWN_EXPERTS]
    assert not any(each.any() for each in (got["x"][0], got["topk_weights"][0], got["topk_weights"][:, 1], *idle))


def test_no_tokens(device):
    problem = Problem(device, **EVERYTHING)
    got = alone(problem, problem.batch(0))
    assert got["l1_weights"].shape == problem.l1.shape and not any(each.any() for each in got.values())


def test_ranks_that_need_different_gradients_serve_each_other():
    problem = Problem(CPU)
    batches, frozen = [problem.batch(9), problem.batch(5)], [OWN_EXPERTS, ("x", "topk_weights", "l2_weights")]
    expected = on_ranks(problem, batches)
    with problem.ranks(2, 9) as ranks:
        got = ranks.run(lambda buffer: problem.gradients(batches[buffer.rank], buffer, frozen[buffer.rank]))
    assert [set(each) for each in got] == [{"y", "x", "topk_weights"}, {"y", "l1_weights"}]
    for own, wanted in zip(got, expected, strict=True):
        assert_equal(wanted, own)


def stacked(wrap):
    """Three calls on one buffer, all before their backward passes."""

    def function(x, **arguments):
        for tag in range(3):
            x = wrap(lambda x, tag=tag: x + megamoe.moe(x / 4, **arguments, tag=tag), x)
        return x

    return function


def directly(block, x):
    return block(x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    problem = Problem(CPU, shared=True)
    batches = [problem.batch(9), problem.batch(0)]
    wraps = directly, lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant)
    with problem.ranks(2, 9) as ranks:
        expected, got = (
            ranks.run(lambda buffer, wrap=wrap: problem.gradients(batches[buffer.rank], buffer, function=stacked(wrap)))
            for wrap in wraps
        )
    assert_equal(joined(got), joined(expected))


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled(device, is_checkpointed):
    problem = Problem(device, **EVERYTHING)

    def layer(x, **arguments):
        if is_checkpointed:
            return checkpoint(lambda x: megamoe.moe(x, **arguments), x, use_reentrant=False)
        return megamoe.moe(x, **arguments)

    compiled = torch.compile(layer, fullgraph=True)
    with problem.buffer(9) as buffer:
        for batch in map(problem.batch, (9, 5, 7, 0)):
            assert_equal(problem.gradients(batch, buffer, function=compiled), problem.gradients(batch, buffer))
        batch = problem.batch(9)
        twice = [lambda x, f=f, **rest: f(f(x, **rest), **rest) for f in (compiled, megamoe.moe)]
        assert_equal(*(problem.gradients(batch, buffer, function=each) for each in twice))


@pytest.mark.gpu
def test_both_passes_can_be_captured(gpu):
    problem = Problem(gpu, **EVERYTHING)
    batch, graph, stream = problem.batch(40), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with problem.buffer(40) as buffer:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            problem.gradients(batch, buffer)
        with torch.cuda.graph(graph, stream=stream):
            got = problem.gradients(batch, buffer)
        for name, new in problem.batch(40).items():
            batch[name].copy_(new)
        graph.replay()
        assert_equal(got, problem.gradients(batch, buffer))


def test_only_the_inputs_are_kept_and_a_change_to_one_is_refused(device):
    problem, kept = Problem(device), []
    with problem.buffer(9) as buffer:
        leaves = problem.leaves(problem.batch(9), buffer)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
            megamoe.moe(**leaves, buffer=buffer)
        assert {each.data_ptr() for each in kept} == {each.data_ptr() for each in leaves.values()}
        y = megamoe.moe(**leaves, buffer=buffer)
        leaves["l2_weights"].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("out_is_x", [False, True])
def test_out(device, out_is_x):
    def function(x, **arguments):
        x = x.clone()
        out = x if out_is_x else torch.empty_like(x)
        assert megamoe.moe(x, **arguments, out=out) is out
        return out

    problem = Problem(device)
    batch = problem.batch(9)
    assert_equal(alone(problem, batch, function=function), alone(problem, batch))


def test_strided_inputs_other_dtypes_and_weights_from_inference_mode(device):
    problem = Problem(device)
    batch = problem.batch(9)
    batch |= {"of_y": batch["of_y"][:1].expand(9, -1), "topk_weights": batch["topk_weights"].bfloat16()}
    with torch.inference_mode():
        weights = problem.l1.clone(), problem.l2.clone()

    def function(x, topk_idx, topk_weights, buffer, **_):
        return megamoe.moe(x.T.contiguous().T, topk_idx.int(), topk_weights, *weights, buffer)

    assert_equal(alone(problem, batch), alone(problem, batch, frozen=OWN_EXPERTS, function=function))


def test_the_graph_keeps_its_buffer():
    problem = Problem(CPU)
    x, ids, weights = problem.inputs(5)
    megamoe.moe(x.requires_grad_(), ids, weights, problem.l1, problem.l2, problem.buffer(5)).sum().backward()
    assert x.grad.any()


def steps(x, topk_idx, topk_weights, l1_weights, l2_weights, buffer, **_):
    received = unfused.dispatch(x, topk_idx, topk_weights, buffer)
    counts = received.rows_per_expert
    gate_up = unfused.grouped_gemm(received.tokens, l1_weights, counts)
    hidden = unfused.swiglu(gate_up, received.routing_weights, counts, token_dtype=torch.bfloat16)
    return unfused.combine(unfused.grouped_gemm(hidden, l2_weights, counts), received, buffer)


@pytest.mark.parametrize("function", [unfused.moe, steps])
@pytest.mark.parametrize("source", ["x", "topk_weights", "l1_weights", "l2_weights"])
def test_the_unfused_path_names_the_way_that_works(function, source):
    problem = Problem(CPU)
    frozen = {"x", "topk_weights", *OWN_EXPERTS} - {source}
    with pytest.raises(RuntimeError, match="to train, give one of those two BF16 tensors"):
        alone(problem, problem.batch(5), frozen=frozen, function=function)


def test_other_gradients_that_are_refused():
    layer = Layer(CPU, storage=Storage("bf16", "block_fp8"))
    x, *rest = inputs = layer.inputs(5)
    with layer.buffer(5) as buffer:
        with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
            megamoe.moe(forward_ad.make_dual(x, x), *rest, layer.l1, layer.l2, buffer)
        megamoe.fp8_fp4_mega_moe(y := torch.empty_like(x), layer.l1.clone().requires_grad_(), layer.l2, buffer)
        x.requires_grad_()
        for output in (y, layer.call(inputs, buffer)):
            with pytest.raises(RuntimeError, match="the shared one too"):
                output.sum().backward()
        [of_x] = torch.autograd.grad(megamoe.moe(*inputs, layer.l1, layer.l2, buffer).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no gradient of a gradient"):
            of_x.sum().backward()


def test_a_peer_that_skips_the_backward_pass_is_an_error():
    problem = Problem(CPU)
    batch = problem.batch(5)

    def step(buffer):
        y = megamoe.moe(**problem.leaves(batch, buffer), buffer=buffer)
        return buffer.rank or y.sum().backward()

    with problem.ranks(2, 5, timeout_s=1) as ranks, pytest.raises(megamoe.CallFailedError, match="ran out of time"):
        ranks.run(step)


def in_processes(rank, device, options):
    problem = Problem(device, **EVERYTHING, experts=6)
    with problem.buffer(40, dist.group.WORLD, timeout_s=60, **options) as buffer:
        # Each routing weight's gradient is one dot product, so among fewer tokens all may happen to be near zero.
        for counts in ([40, 0, 13], [4, 3, 4], [0, 0, 0]):
            batches, got = [problem.batch(count) for count in counts], [None] * 3
            batches[2]["topk_idx"][:, 0] = 2**32 + 1
            own = problem.gradients(batches[rank], buffer)
            assert_equal(problem.gradients(batches[rank], buffer), own)
            dist.all_gather_object(got, own)
            problem.assert_close(got, batches)

        leaves = problem.leaves(problem.batch(3), buffer)
        y = megamoe.moe(**leaves, buffer=buffer)
        with pytest.raises(megamoe.CallFailedError):
            y.sum().backward() if rank else megamoe.moe(**leaves, buffer=buffer)
            buffer.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"transport": "collective"}, {"transport": "collective", "decode_tokens": 4, "chunk_tokens": 16}]
)
def test_processes_on_each_transport(device, tmp_path, options):
    assert exit_codes(in_processes, 3, tmp_path, device, options) == [0] * 3
