"""A tracer records the layer's operator, or raises. It never leaves a call out."""

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")

TRACERS = {
    "jit": lambda model, inputs: torch.jit.trace(model, inputs, check_trace=False),
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
    "pre_dispatch": lambda model, inputs: make_fx(model, pre_dispatch=True)(*inputs),
    "export": lambda model, inputs: torch.export.export(model, inputs).module(),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids, weights):
        return self.function(x, ids, weights)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", ["function", "module", "placed"])
def test_a_traced_layer_follows_new_inputs(device, tracer, kind):
    layer = Layer(device)
    first, second = tuple(layer.inputs(8)), layer.inputs(8)
    with layer.buffer(8) as buffer:
        if kind == "function":
            model = Calling(lambda *inputs: megamoe.moe(*inputs, layer.l1, layer.l2, buffer, **layer.options, tag=5))
        else:
            model = layer.module(buffer, range(7, -1, -1) if kind == "placed" else None)
        assert_same_bits(TRACERS[tracer](model, first)(*second), layer.expected(second))


@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre_dispatch", "export"])
def test_what_is_no_operator_cannot_be_traced(device, tracer):
    layer = Layer(device)
    with layer.buffer(8) as buffer:
        for function in (
            lambda *inputs: layer.call(inputs, buffer, megamoe.unfused.moe),
            lambda x, *_: (megamoe.fp8_fp4_mega_moe(x, layer.l1, layer.l2, buffer), x)[1],
            lambda x, *_: megamoe.unfused.stage_tokens(x).codes,
        ):
            with pytest.raises(RuntimeError, match=r"the trace would leave it out|Cannot access data pointer"):
                TRACERS[tracer](Calling(function), tuple(layer.inputs(8)))
        buffer.check()


def test_a_mode_that_only_looks_on_changes_nothing(device):
    layer = Layer(device)
    inputs = layer.inputs(8)
    with layer.buffer(8) as buffer, FlopCounterMode(display=False):
        results = [layer.call(inputs, buffer, function) for function in (megamoe.moe, megamoe.unfused.moe)]
    for y in results:
        assert_same_bits(y, layer.expected(inputs))


def test_layers_with_different_tags_share_one_compiled_graph():
    layer, counter = Layer(torch.device("cpu")), CompileCounter()
    inputs = layer.inputs(8)
    with layer.buffer(8) as buffer:
        for tag in (None, None, None, 1, 2**61, -5):
            module = megamoe.MegaMoE(buffer, layer.l1, layer.l2, **layer.options, tag=tag)
            assert_same_bits(torch.compile(module, backend=counter, fullgraph=True)(*inputs), layer.expected(inputs))
    assert counter.frame_count == 1
