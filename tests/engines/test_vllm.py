"""The plug-in against vLLM's own classes. It needs vLLM and megamoe installed, and uses the GPU if there is one."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from layers import CLAMP, Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import Variant
from megamoe.integrations.vllm_experts import MegaMoEExperts
from processes import exit_codes
from transformers import AutoConfig
from vllm import distributed
from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as theirs
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights, initialize_single_dummy_weight
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.models.deepseek_v4.nvidia import model as deepseek
from vllm.plugins import load_general_plugins

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def engine(rank=0, num_ranks=1, meeting_point="env://"):
    # vLLM's own collectives refuse ranks that share a GPU, and the layer uses none of them.
    unused = {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    os.environ.update(MEGAMOE_VLLM="1", **unused)
    distributed.set_custom_all_reduce(False)
    load_general_plugins()
    config = VllmConfig(device_config=DeviceConfig(DEVICE.type))
    config.kernel_config.moe_backend = "deep_gemm_mega_moe"
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.tensor_parallel_size = num_ranks
    config.scheduler_config.max_num_batched_tokens = 32
    with set_current_vllm_config(config), torch.no_grad(), DEVICE:
        distributed.init_distributed_environment(num_ranks, rank, meeting_point, 0, "gloo")
        distributed.initialize_model_parallel(num_ranks)
        yield config
        distributed.destroy_model_parallel()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with engine(meeting_point=f"file://{tmp_path_factory.mktemp('vllm')}/store") as config:
        yield config


@pytest.fixture
def config(running):
    running.compilation_config.static_forward_context.clear()
    return running


def make_experts(config, num_slots=8, create=theirs.DeepGemmMegaMoEExperts, **changes):
    group = distributed.get_ep_group()
    local = num_slots // group.world_size
    arguments = {
        "num_experts": num_slots,
        "num_local_experts": local,
        "experts_start_idx": group.rank_in_group * local,
        "num_logical_experts": 8,
        "top_k": 2,
        "hidden_size": 256,
        "intermediate_size": 128,
        "activation": theirs.MegaMoEActivation("swiglu", clamp=CLAMP),
        "weight_format": theirs.MEGA_MOE_MXFP4,
        "prefix": "model.layers.0.ffn.experts",
    }
    return create(config, **arguments | changes)


def checkpoint_of(layer, suffixes=("weight", "weight_scale")):
    """Every tensor of codes comes before any scales, as it may in a file."""
    for half, suffix in enumerate(suffixes):
        for expert in range(layer.experts):
            parts = (*layer.w1[half][expert].chunk(2), layer.w2[half][expert])
            for stem, part in zip(("w1", "w3", "w2"), parts, strict=True):
                yield f"{expert}.{stem}.{suffix}", part.cpu().view((torch.int8, torch.float8_e8m0fnu)[half])


def load(experts, layer, **options):
    loaded = set(experts.load_weights(checkpoint_of(layer, **options)))
    finalize_model_weights(experts)
    assert loaded == {name for name, _ in experts.named_parameters()}
    return experts


def run(experts, inputs, *shared):
    with torch.inference_mode():
        return experts(inputs.x, inputs.topk_weights, inputs.topk_idx, *shared)


@pytest.mark.parametrize(("setting", "outcome"), [("", "False"), ("1", "True"), ("yes", "MEGAMOE_VLLM is 'yes'")])
def test_the_entry_point_is_off_unless_asked_for(setting, outcome):
    code = (
        "from vllm.plugins import load_general_plugins; load_general_plugins(); import sys\n"
        "assert 'megamoe.integrations.vllm' in sys.modules\n"
        f"from {theirs.__name__} import DeepGemmMegaMoEExperts as Experts; print('__new__' in vars(Experts))"
    )
    environment = os.environ | {"MEGAMOE_VLLM": setting}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert outcome in (result.stderr if result.returncode else result.stdout).splitlines()[-1]


@pytest.mark.parametrize("suffixes", [("weight", "weight_scale"), ("weight_packed", "weight_scale")])
def test_loading_and_reloading_in_place(config, suffixes):
    experts = make_experts(config)
    assert type(experts) is MegaMoEExperts
    addresses = [parameter.data_ptr() for parameter in experts.parameters()]
    for seed in range(2):
        layer = Layer(DEVICE, seed=seed)
        load(experts, layer, suffixes=suffixes)
        for inputs in (layer.inputs(32), layer.inputs(0)):
            assert_same_bits(run(experts, inputs), layer.expected(inputs))
    assert [parameter.data_ptr() for parameter in experts.parameters()] == addresses


def test_padding_shared_experts_and_captured_ids(config, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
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
    experts, inputs = (
        load(make_experts(config, activation=theirs.MegaMoEActivation(*variant[:4])), layer),
        layer.inputs(9),
    )
    assert_same_bits(run(experts, inputs), layer.expected(inputs))


def test_dummy_weights_give_finite_outputs(config):
    experts = make_experts(config)
    for name, parameter in experts.named_parameters():
        initialize_single_dummy_weight(parameter, name=name)
    y = run(experts, Layer(DEVICE).inputs(8))
    assert y.isfinite().all() and y.any()


def test_what_is_not_supported_says_so(config):
    for changes, message in [
        ({"weight_format": theirs.MEGA_MOE_NVFP4}, "has nvfp4 experts"),
        ({"weight_format": theirs.MEGA_MOE_FP8_BLOCK_SM90}, "has fp8_block_sm90 experts"),
        ({"hidden_size": 2848}, "hidden_size of .* is 2848"),
    ]:
        with pytest.raises((NotImplementedError, ValueError), match=message):
            make_experts(config, **changes)
    experts = make_experts(config)
    with pytest.raises(ValueError, match=r"experts\.3\.w2: weights codes has shape"):
        list(
            experts.load_weights((f"3.w2.{suffix}", torch.zeros(4, 4).byte()) for suffix in ("weight", "weight_scale"))
        )
    list(experts.load_weights([next(checkpoint_of(Layer(DEVICE)))]))
    with pytest.raises(ValueError, match=r"experts\.0\.w1 was loaded without its weight_scale"):
        finalize_model_weights(experts)


def test_ways_of_running_that_it_would_get_wrong_raise(config, monkeypatch):
    with pytest.raises(NotImplementedError, match="Derived changes vLLM's layer"):
        make_experts(config, create=type("Derived", (theirs.DeepGemmMegaMoEExperts,), {}))
    with pytest.raises(NotImplementedError, match="as in a layerwise reload"):
        list(make_experts(config).load_weights([("0.w1.weight", torch.empty(128, 128, device="meta"))]))
    monkeypatch.setattr(config.parallel_config, "enable_dbo", True)
    with pytest.raises(NotImplementedError, match="microbatching is on"):
        make_experts(config, prefix="model.layers.1.ffn.experts")


def test_the_moe_block_of_deepseek_v4_builds_and_loads_it(config, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 8, "num_experts_per_tok": 2}
    options = {"swiglu_limit": CLAMP, "topk_method": "noaux_tc", "architectures": ["DeepseekV4ForCausalLM"]}
    AutoConfig.for_model("deepseek_v4", **sizes, **options).save_pretrained(tmp_path)
    monkeypatch.setattr(config, "model_config", ModelConfig(str(tmp_path), skip_tokenizer_init=True, dtype="bfloat16"))
    block = deepseek.DeepseekV4MoE(config, "model.layers.0.ffn", num_hash_layers=0)
    assert type(block.experts) is MegaMoEExperts and block.shared_experts is not None

    # By the model's own tables, from the checkpoint's names to its parameters and their loaders.
    layer, parameters = Layer(DEVICE), dict(block.named_parameters(prefix="model.layers.0.ffn"))
    stored = ((f"layers.0.ffn.experts.{name}", tensor) for name, tensor in checkpoint_of(layer, ("weight", "scale")))
    for name, tensor in deepseek._make_deepseek_v4_weights_mapper("fp4").apply(stored):
        for ours, stem, expert, shard in deepseek.make_deepseek_v4_expert_params_mapping(8):
            if stem in name:
                parameter = parameters[name.replace(stem, ours)]
                assert parameter.weight_loader(parameter, tensor, name.replace(stem, ours), shard, expert, True)
    inputs = layer.inputs(20)
    assert_same_bits(run(block.experts, inputs), layer.expected(inputs))
    assert deep_gemm_warmup._get_fp8_fp4_mega_moe_m_values(block, 32) == [32]


def on_two_ranks(rank, rearranges):
    layer = Layer(DEVICE)
    inputs = [layer.inputs(tokens) for tokens in (32, 5)][rank]
    with engine(rank, 2) as config:
        experts = load(make_experts(config), layer)
        assert_same_bits(run(experts, inputs), layer.expected(inputs))
        if not rearranges:
            return

        old, new = torch.arange(8, device="cpu"), torch.tensor([5, 0, 7, 2, 1, 6, 3, 4], device="cpu")
        group, weights = distributed.get_ep_group(), [experts.get_expert_weights()]
        spare = [torch.empty_like(part) for part in weights[0]]
        communicator = create_eplb_communicator(group, "torch_gloo", weights, spare)
        rearrange_expert_weights_inplace(old[None], new[None], weights, spare, group.cpu_group, communicator)
        moved = inputs._replace(topk_idx=new.argsort().to(DEVICE)[inputs.topk_idx])
        assert_same_bits(run(experts, moved), layer.expected(inputs))


@pytest.mark.parametrize("rearranges", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_two_ranks_and_the_load_balancer_moving_experts(tmp_path, rearranges):
    assert exit_codes(on_two_ranks, 2, tmp_path, rearranges) == [0, 0]


@pytest.mark.gpu
def test_replicas_in_a_cuda_graph(config):
    """vLLM maps ids to replicas in a Triton kernel, and not at all on the CPU."""
    layer = Layer(DEVICE)
    experts, inputs = load(make_experts(config, num_slots=10), layer), layer.inputs(32)
    loads = torch.zeros(1, 10, dtype=torch.int32)
    slots = torch.tensor([[[0, 8], [1, 9], *([expert, -1] for expert in range(2, 8))]])
    experts.set_eplb_state(0, loads, slots, (slots >= 0).sum(2))
    experts.eplb_state.should_record_tensor = torch.tensor(True)
    experts.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(32)]
    run(experts, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(experts, inputs)
    graph.replay()
    assert_same_bits(y, layer.expected(inputs))
    assert loads.sum() == 2 * 32 * 2 and loads[0, 8:].any()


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
