"""The operator, torch.compile and gradients."""

import gc
import subprocess
import sys

import megamoe
import pytest
import torch
from layers import CLAMP, PATHS, Layer, assert_same_bits
from megamoe.bench.models import VARIANTS
from megamoe.fused import operator_arguments
from torch._dynamo.utils import counters


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


@pytest.mark.slow
def test_importing_megamoe_loads_no_integration():
    heavy = "transformers vllm sglang safetensors torch._dynamo deep_gemm deep_ep"
    heavy += " megamoe.compat megamoe.checkpoint megamoe.integrations"
    code = f"import sys, megamoe; print([name for name in {heavy.split()} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(("tokens", "token_format"), [(9, "bf16"), (0, "bf16"), (9, "ue8m0"), (9, "fp32")])
def test_opcheck(device, tokens, token_format):
    layer = Layer(device)
    x, ids, weights = layer.inputs(tokens)
    x = x if token_format == "bf16" else megamoe.quantize_fp8(x, token_format)
    statistics = torch.zeros(layer.experts, dtype=torch.int32, device=device) if tokens else None
    with layer.buffer(16) as buffer:
        arguments = (*operator_arguments(x, ids, weights, layer.l1, layer.l2, buffer), statistics)
        results = torch.library.opcheck(torch.ops.megamoe.moe, arguments, {"activation_clamp": CLAMP})
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_with_variants(device):
    layer = Layer(device, variant=VARIANTS["gpt-oss-120b"])
    biases = layer.options.pop("l1_bias"), layer.options.pop("l2_bias")
    with layer.buffer(16) as buffer:
        arguments = (*operator_arguments(*layer.inputs(9), layer.l1, layer.l2, buffer), None, *biases)
        assert set(torch.library.opcheck(torch.ops.megamoe.moe, arguments, layer.options).values()) == {"SUCCESS"}


def test_opcheck_of_the_map(device):
    ids = torch.tensor([[0, 2], [-1, 0]], device=device)
    results = torch.library.opcheck(
        torch.ops.megamoe.map_experts, (ids, megamoe.replica_table([0, 1, 2, 0], device), 3, 0)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_token_count(device, backend):
    layer = Layer(device)
    statistics = torch.zeros(layer.experts, dtype=torch.int32, device=device)
    with layer.buffer(64) as buffer:

        def block(inputs):
            return layer.call(inputs, buffer, cumulative_local_expert_recv_stats=statistics)

        compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
        sizes = (5, 33, 64, 17, 1, 0)
        for tokens in sizes:
            inputs = layer.inputs(tokens)
            assert_same_bits(compiled(inputs), layer.call(inputs, buffer))
            assert counters["stats"]["unique_graphs"] == 1 or tokens < 2  # PyTorch gives 0 and 1 their own.
        assert statistics.sum() == sum(sizes) * layer.topk
        with pytest.raises(ValueError, match="x has 65 tokens but the buffer holds 64"):
            compiled(layer.inputs(65))


@pytest.mark.slow
def test_moe_itself_compiles_with_fp8_tokens_variants_and_out(device):
    layer = Layer(device, variant=VARIANTS["gpt-oss-120b"])
    inputs = layer.inputs(12)
    out = torch.empty_like(inputs.x)
    with layer.buffer(16) as buffer:
        quantized = inputs._replace(x=megamoe.quantize_fp8(inputs.x))
        assert layer.call(quantized, buffer, torch.compile(megamoe.moe, fullgraph=True), out=out) is out
    assert_same_bits(out, layer.expected(inputs))


@pytest.mark.parametrize("tokens", [0, 4])
def test_calls_are_neither_dropped_nor_merged_nor_reordered(device, tokens, monkeypatch):
    """Peers wait for every call, whether or not this rank uses its result."""
    layer, seen = Layer(device), []
    run = megamoe.fused._run
    monkeypatch.setattr(megamoe.fused, "_run", lambda inputs, *rest: seen.append(len(inputs[0])) or run(inputs, *rest))
    with layer.buffer(16) as buffer:

        @torch.compile(fullgraph=True)
        def block(unused, first, second):
            layer.call(unused, buffer)
            a, b, c = layer.call(first, buffer), layer.call(second, buffer), layer.call(first, buffer)
            return c, b, a

        block(layer.inputs(tokens), layer.inputs(7), layer.inputs(9))
    assert seen == [tokens, 7, 9, 7]


def test_the_operator_names_a_buffer_that_is_gone():
    layer = Layer(torch.device("cpu"))
    buffer = layer.buffer(4)
    arguments = (*operator_arguments(*layer.inputs(4), layer.l1, layer.l2, buffer), None)
    buffer.destroy()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        torch.ops.megamoe.moe(*arguments)
    del buffer
    gc.collect()
    with pytest.raises(RuntimeError, match="no such buffer is alive"):
        torch.ops.megamoe.moe(*arguments)


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.slow
def test_reduce_overhead(device, as_module):
    layer = Layer(device)
    placement = [*range(8), 3, 5]
    with layer.buffer(64, num_slots=10 if as_module else 8) as buffer:
        module = layer.module(buffer, placement if as_module else None)
        experts = module if as_module else lambda *inputs: layer.call(inputs, buffer)

        def block(x, ids, weights):
            return experts(experts(x, ids, weights), ids, weights)

        compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True, dynamic=True)
        sizes = [5, 40] * 4
        for step, tokens in enumerate(sizes):
            if as_module and step == 6:
                module.move_experts(placement[::-1])
            inputs = layer.inputs(tokens)
            with torch.inference_mode():
                y = compiled(*inputs).clone()
            assert_same_bits(y, layer.expected(inputs._replace(x=layer.expected(inputs))))
        buffer.check()
        assert not as_module or module.recv_stats.sum() == 2 * layer.topk * sum(sizes[6:])
        if device.type == "cuda":
            assert counters["inductor"]["cudagraph_skips"] == 0
            with torch.inference_mode(), pytest.MonkeyPatch.context() as patch:
                patch.setattr(megamoe.fused, "_run", None)  # A replay runs none of our Python.
                assert_same_bits(compiled(*inputs), y)


@pytest.mark.parametrize("path", [*PATHS, pytest.param(torch.compile(megamoe.moe, fullgraph=True), id="compiled")])
@pytest.mark.parametrize("source", ["x", "topk_weights"])
def test_a_forward_pass_works_and_a_backward_pass_raises(device, path, source):
    layer = Layer(device)
    inputs = layer.inputs(6)
    expected = layer.expected(inputs)
    needing = getattr(inputs, source).requires_grad_()
    with layer.buffer(8) as buffer:
        y = layer.call(inputs, buffer, path)
        assert_same_bits(y.detach(), expected)
        with pytest.raises(RuntimeError, match="megamoe is for inference"):
            (y.sum() + needing.sum()).backward()
        with torch.no_grad():
            assert not layer.call(inputs, buffer, path).requires_grad


@pytest.mark.parametrize("is_leaf", [False, True])
def test_out_may_be_an_x_that_needs_a_gradient(is_leaf):
    layer = Layer(torch.device("cpu"))
    inputs = layer.inputs(6)
    expected = layer.expected(inputs)
    x = inputs.x.requires_grad_() if is_leaf else inputs.x.requires_grad_().clone()
    with layer.buffer(8) as buffer:
        assert layer.call(inputs._replace(x=x), buffer, out=x) is x
    assert_same_bits(x.detach(), expected)
    if not is_leaf:
        with pytest.raises(RuntimeError, match="megamoe is for inference"):
            x.sum().backward()


def test_the_operator_has_no_gradient_either():
    layer = Layer(torch.device("cpu"))
    with layer.buffer(8) as buffer:
        x, *rest = operator_arguments(*layer.inputs(6), layer.l1, layer.l2, buffer)
        y = torch.ops.megamoe.moe(x.requires_grad_(), *rest, None)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        y.sum().backward()
