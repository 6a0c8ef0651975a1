"""`route` under autograd, the compiler, tracers and CUDA graphs."""

import megamoe
import pytest
import torch
from megamoe import reference
from megamoe._router.rule import SCORINGS, Rule
from megamoe.testing import relative_error
from routers import FORMS, random_router
from test_router import assert_equal
from test_tracing import TRACERS, pytestmark  # noqa: F401
from torch._dynamo.utils import counters

LEARNED = ("x", "gate", "gate_bias")


def gradients(route, arguments, loss=None):
    leaves = {name: arguments[name].detach().requires_grad_() for name in LEARNED if name in arguments}
    outputs = route(**arguments | leaves)
    factors = torch.linspace(-1, 2, outputs[1].shape[1], device=outputs[1].device)
    return torch.autograd.grad((outputs[1] * factors).sum() if loss is None else loss(*outputs), list(leaves.values()))


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_match_float64(device, form, renormalize):
    x, options = random_router(form, 9, 128, device, torch.float32)
    arguments = options | {"x": x, "renormalize": renormalize}
    exact = gradients(reference.route, arguments | {name: arguments[name].double() for name in ("x", "gate")})
    for found, expected in zip(gradients(megamoe.route, arguments), exact, strict=True):
        assert relative_error(found, expected) < (3e-3 if found.dtype == torch.bfloat16 else 1e-5)


def test_a_loss_on_the_scores_and_logits_reaches_the_gate(device):
    x, options = random_router("qwen3", 9, 128, device, torch.float32)

    def plain(x, gate, topk):
        logits = x.float() @ gate.T
        return *reference.route(x, gate, topk), logits.softmax(1), logits

    def loss(ids, weights, scores, logits):
        return scores.mean(0)[ids].sum() + logits.logsumexp(1).square().mean()

    found = gradients(megamoe.route, options | {"x": x, "return_scores": True, "return_logits": True}, loss)
    assert relative_error(found[1], gradients(plain, options | {"x": x}, loss)[1]) < 1e-5


@pytest.mark.parametrize("scoring", SCORINGS)
def test_padding_and_vanishing_scores_give_finite_gradients(device, scoring):
    x, options = random_router((8, ["gate_bias"], {"topk": 2, "scoring": scoring}), 4, 64, device, torch.float32)
    x[1], x[2] = torch.nan, -1000 * options["gate"].sum(0)
    arguments = options | {"return_scores": True}

    def loss(ids, weights, scores):
        return weights[:, 0].sum() + scores[:, 0].sum()

    is_padding = torch.arange(4, device=device) == 1
    of_x, *others = gradients(megamoe.route, arguments | {"x": x, "is_padding": is_padding}, loss)
    assert of_x.isfinite().all() and not of_x[1].any() and of_x[0].any()
    torch.testing.assert_close(others, list(gradients(megamoe.route, arguments | {"x": x[~is_padding]}, loss)[1:]))


def test_learning_changes_no_bits(device):
    x, options = random_router("v3", 9, 128, device)
    served = megamoe.route(x, **options)
    with torch.autocast(device.type, torch.bfloat16):
        learned = megamoe.route(x.requires_grad_(), **options)
    assert learned[1].requires_grad
    assert_equal(learned, served)


@pytest.mark.parametrize("tokens", [0, 9])
def test_opcheck(device, tokens):
    x, options = random_router("every expert", tokens, 576, device)
    tensors = [each.requires_grad_() for each in (x, options["gate"], options["gate_bias"])]
    arguments = *tensors, options["selection_bias"], None, *Rule(2, "sigmoid")
    assert set(torch.library.opcheck(torch.ops.megamoe.route, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_batch(device, backend):
    x, options = random_router("v3", 70, 128, device, torch.float32)
    compiled = torch.compile(
        lambda **arguments: megamoe.route(**arguments), backend=backend, fullgraph=True, dynamic=True
    )
    for tokens in (70, 5, 33):
        assert_equal(compiled(x=x[:tokens].clone(), **options), megamoe.route(x[:tokens], **options))
    assert counters["stats"]["unique_graphs"] == 1
    for found, expected in zip(
        *(gradients(each, options | {"x": x}) for each in (compiled, megamoe.route)), strict=True
    ):
        assert relative_error(found, expected) < (3e-3 if found.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_router_follows_new_tokens(device, tracer):
    x, options = random_router("v3", 8, 64, device)

    class Router(torch.nn.Module):
        def forward(self, tokens):
            return megamoe.route(tokens, **options)

    assert_equal(TRACERS[tracer](Router(), (x[:4].clone(),))(x[4:]), megamoe.route(x[4:], **options))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200, 8192])
def test_a_replayed_graph_follows_the_kernel_before_it(gpu, tokens):
    x, options = random_router("v3", tokens, 1024, gpu)
    megamoe.route(x, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        options["gate"].copy_(options["gate"].roll(1, 0))
        outputs = megamoe.route(x.neg_(), **options)
    for _ in range(20):
        graph.replay()
        assert_equal(outputs, megamoe.route(x, **options))
