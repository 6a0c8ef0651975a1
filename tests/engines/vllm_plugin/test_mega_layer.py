"""The Mega MoE layer alone."""

import threading

import pytest
import torch
from in_process import DEVICE, configure, launches_of
from layers import Layer, assert_same_bits
from mega_experts import checkpoint_of, load, make_experts, run
from megamoe import testing
from megamoe.bench.models import Variant
from megamoe.integrations.vllm_experts import MegaMoEExperts
from vllm.forward_context import ForwardContext, override_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as theirs
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.v1.worker import ubatching


@pytest.fixture
def config(one_rank, checkpoint):
    with DEVICE:
        yield configure(checkpoint("qwen3"))


@pytest.mark.parametrize("suffixes", [("weight", "weight_scale"), ("weight_packed", "weight_scale")])
@pytest.mark.parametrize("create", [theirs.DeepGemmMegaMoEExperts, MegaMoEExperts])
def test_loading_and_reloading_in_place(config, suffixes, create):
    experts = make_experts(config, create=create)
    assert type(experts) is MegaMoEExperts
    addresses = [parameter.data_ptr() for parameter in experts.parameters()]
    for seed in range(2):
        layer = Layer(DEVICE, seed=seed)
        load(experts, layer, suffixes=suffixes)
        for inputs in (layer.inputs(32), layer.inputs(0)):
            assert_same_bits(run(experts, inputs), layer.expected(inputs))
    assert [parameter.data_ptr() for parameter in experts.parameters()] == addresses


def test_a_subclass_that_only_renames_tensors_is_served(config):
    class Renaming(theirs.DeepGemmMegaMoEExperts):
        def load_weights(self, weights):
            return super().load_weights((name.replace("codes", "weight"), tensor) for name, tensor in weights)

    layer = Layer(DEVICE)
    experts = load(make_experts(config, create=Renaming), layer, suffixes=("codes", "weight_scale"))
    inputs = layer.inputs(9)
    assert isinstance(experts, Renaming)
    assert_same_bits(run(experts, inputs), layer.expected(inputs))


def test_an_unknown_models_padding_shared_expert_and_captured_ids(config):
    layer, captured = Layer(DEVICE), []
    experts, inputs = load(make_experts(config), layer), layer.inputs(9)
    expected = layer.expected(inputs)
    assert_same_bits(run(experts, inputs, torch.nn.Identity()), expected + inputs.x)
    experts.capture_fn = captured.append
    inputs.x[6:], expected[6:] = torch.nan, 0
    with override_forward_context(ForwardContext({}, {}, {}, is_padding=torch.arange(32) >= 6)):
        assert_same_bits(run(experts, inputs), expected)
    assert torch.equal(*captured, inputs.topk_idx)


@pytest.mark.parametrize("variant", [Variant("situ", None, 2.0, 3.0), Variant("swiglu", 7.0, 1.702, 1.0)])
def test_other_activations(config, variant):
    layer = Layer(DEVICE, variant=variant)
    experts = load(make_experts(config, activation=theirs.MegaMoEActivation(*variant[:4])), layer)
    inputs = layer.inputs(9)
    assert_same_bits(run(experts, inputs), layer.expected(inputs))


def test_bad_tensors_are_named(config):
    experts, layer = make_experts(config), Layer(DEVICE)
    with pytest.raises(ValueError, match=r"experts\.3\.w2: weights codes has shape"):
        list(experts.load_weights((f"3.w2.{name}", torch.zeros(4, 4).byte()) for name in ("weight", "weight_scale")))
    with pytest.raises(ValueError, match="is on the meta device"):
        list(experts.load_weights([("0.w1.weight", torch.empty(128, 128, device="meta"))]))
    list(experts.load_weights([next(checkpoint_of(Layer(DEVICE, seed=1)))]))
    with pytest.raises(ValueError, match=r"experts\.0\.w1 was loaded without its weight_scale"):
        finalize_model_weights(experts)

    # Scales come first this time, and must not meet the codes that the failed load left.
    list(experts.load_weights(reversed(list(checkpoint_of(layer)))))
    finalize_model_weights(experts)
    inputs = layer.inputs(32)
    assert_same_bits(run(experts, inputs), layer.expected(inputs))


def test_torch_compile_before_any_call(config):
    layer = Layer(DEVICE)
    compiled = torch.compile(load(make_experts(config), layer), fullgraph=True, dynamic=True, backend="aot_eager")
    for inputs in (layer.inputs(32), layer.inputs(5)):
        with set_forward_context(None, config, len(inputs.x)):
            y = run(compiled, inputs)
        assert_same_bits(y, layer.expected(inputs))


def test_each_micro_batch_has_a_buffer(config, monkeypatch):
    """vLLM tells them apart by their threads."""
    config.parallel_config.enable_dbo = True
    layer, buffers, outputs = Layer(DEVICE), {}, {}
    experts, inputs = load(make_experts(config), layer), [layer.inputs(count) for count in (32, 31)]

    def micro_batch(index):
        monkeypatch.setitem(ubatching._THREAD_ID_TO_CONTEXT, threading.get_ident(), index)
        buffers[index], outputs[index] = experts.get_symm_buffer(), run(experts, inputs[index])

    whole_batch = experts.get_symm_buffer()
    threads = [threading.Thread(target=micro_batch, args=(index,)) for index in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert buffers[0] is whole_batch and buffers[1] is not whole_batch
    for index in range(2):
        assert_same_bits(outputs[index], layer.expected(inputs[index]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_replicas_in_a_cuda_graph(config, dtype):
    """vLLM maps ids to replicas in a Triton kernel, and not at all on the CPU."""
    layer = Layer(DEVICE)
    experts, inputs = load(make_experts(config, num_slots=10), layer), layer.inputs(32, masked_ratio=0.1)
    inputs, loads = inputs._replace(topk_idx=inputs.topk_idx.to(dtype)), torch.zeros(1, 10, dtype=torch.int32)
    slots = torch.tensor([[[0, 8], [1, 9], *([expert, -1] for expert in range(2, 8))]])
    experts.set_eplb_state(0, loads, slots, (slots >= 0).sum(2))
    experts.eplb_state.should_record_tensor = torch.tensor(True)
    experts.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(32)]
    mapping, ours = launches_of(lambda: run(experts, inputs))
    assert "eplb_map_and_record" in mapping and "mega_moe_kernel" in ours
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(experts, inputs)
    loads.zero_()
    graph.replay()
    assert_same_bits(y, layer.expected(inputs))
    assert loads.sum() == (inputs.topk_idx >= 0).sum() and loads[0, 8:].any()


@pytest.mark.gpu
def test_it_agrees_with_the_layer_that_it_replaces(config):
    def original(*arguments, **options):
        experts = object.__new__(theirs.DeepGemmMegaMoEExperts)
        experts.__init__(*arguments, **options)
        return experts

    layer, sizes = Layer(DEVICE, hidden=1024, intermediate=512), {"hidden_size": 1024, "intermediate_size": 512}
    inputs = layer.inputs(32)
    ours = run(load(make_experts(config, **sizes), layer), inputs)
    expected = run(load(make_experts(config, create=original, prefix="original.0", **sizes), layer), inputs)
    assert 0 < testing.relative_error(ours, expected) <= 2**0.5 * testing.REFERENCE_LIMIT  # Each has its own error.
