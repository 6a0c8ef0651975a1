"""Converting transformers models, which are built from a config."""

import copy
import os
from pathlib import Path

import megamoe
import pytest
import torch
import torch.distributed as dist
import transformers
from layers import CLAMP, Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import Storage
from megamoe.integrations.transformers import convert
from models import build
from processes import exit_codes
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, replace_with_fp8_linear
from writers import build as build_family

pytestmark = pytest.mark.filterwarnings("ignore:convert rounds floating experts")

CPU = torch.device("cpu")
GRANITE_1B = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 64,
    "residual_multiplier": 0.22,
}


def text(device, length, seed=0):
    return torch.randint(3, 96, (1, length), generator=torch.Generator().manual_seed(seed)).to(device)


def first_experts(model):
    return next(module for module in model.modules() if hasattr(module, "is_concatenated"))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    import granite_generate

    return granite_generate


def check_against_plain_pytorch(example, model, length):
    plain = example.with_rounded_experts(model)
    conversion = convert(model, num_max_tokens_per_rank=length // 2)
    assert len(conversion.buffers) == 1 and len(conversion.layers) == model.config.num_hidden_layers
    # Drawn from the plain model's whole distribution, so that the perplexity depends on the experts. Its likeliest
    # tokens alone would be those that its own rounding errors favour.
    ids = plain.generate(text(model.device, 4).expand(8, -1), max_length=length // 8, do_sample=True, top_k=0)
    result = example.compare(model, plain, ids)
    conversion.check()
    print(
        f"worst layer: {max(result.layer_errors):.4f}, with FP8 {max(result.layer_errors_with_fp8):.4f}; {result[2:]}"
    )
    assert result.passed() and all(0 < error <= testing.REFERENCE_LIMIT for error in result.layer_errors)

    for layer in conversion.layers.values():
        layer.l2_row_scales.neg_()
    assert example.perplexity_of(model, ids) > (1 + example.PERPLEXITY_LIMIT) * result.plain_perplexity


def test_each_layer_and_the_perplexity_match_plain_pytorch(device, example):
    check_against_plain_pytorch(example, build(device=device), 256)


@pytest.mark.gpu
def test_the_same_at_the_shape_of_granite(gpu, example):
    check_against_plain_pytorch(example, build(device=gpu, **GRANITE_1B, initializer_range=0.03), 256)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "olmoe"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_models_generate_and_free_their_weights(device, kind, dtype):
    model = build(kind, device, dtype, eos_token_id=None)
    conversion = convert(model, num_max_tokens_per_rank=4)
    assert first_experts(model).gate_up_proj.numel() == 0
    assert model.generate(text(device, 9), max_new_tokens=3, do_sample=False).shape == (1, 12)
    assert all(layer.recv_stats.sum() == 11 * 2 for layer in conversion.layers.values())
    with pytest.raises(ValueError, match="already converted"):
        convert(model)


@torch.no_grad()
@pytest.mark.parametrize("hidden_act", ["silu", "gelu_pytorch_tanh"])
def test_bf16_experts_are_used_as_they_are(device, hidden_act):
    model = build("mixtral", device, hidden_act=hidden_act)
    experts, exact = first_experts(model), copy.deepcopy(first_experts(model)).double()
    layer = next(iter(convert(model, encoding="bf16").layers.values()))
    assert torch.equal(layer.l1_blocks.double(), exact.gate_up_proj)
    x, ids, weights = testing.random_inputs(20, model.config.hidden_size, exact.num_experts, 2, torch.Generator(device))
    exact.config._experts_implementation = "eager"
    expected = exact(x.double(), ids, weights.double())
    assert testing.relative_error(experts(x, ids, weights), expected) <= testing.BF16_REFERENCE_LIMIT


@pytest.mark.gpu
def test_converting_from_the_cpu_and_then_moving(gpu):
    moved, model = build(), build().to(gpu)
    convert(moved, device=gpu)
    convert(model)
    with torch.no_grad():
        assert_same_bits(moved.to(gpu)(text(gpu, 9)).logits, model(text(gpu, 9)).logits)


@pytest.mark.slow
def test_a_converted_model_compiles_whole(device):
    model = build(device=device)
    convert(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for length in (5, 9):
            assert_same_bits(*(run(text(device, length), use_cache=False).logits for run in (compiled, model)))


def deepseek_v4():
    return build("deepseek_v4", n_routed_experts=8, swiglu_limit=CLAMP, num_key_value_heads=1, expert_dtype="fp4")


def fill(parameter, values):
    parameter.requires_grad_(False).data = values


@pytest.mark.parametrize("storage", ["plain", "transposed and interleaved", "mxfp4"])
def test_the_clamp_is_found_and_each_storage_is_read(storage):
    layer, model = Layer(CPU), deepseek_v4()
    if storage == "mxfp4":
        replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config(scale_fmt="ue8m0"))
    for experts in [module for module in model.modules() if hasattr(module, "is_concatenated")]:
        for name, (codes, scales) in (("gate_up_proj", layer.w1), ("down_proj", layer.w2)):
            dense = megamoe.reference.dequantize_mxfp4(codes, scales).bfloat16()
            if storage == "mxfp4":
                setattr(experts, name, torch.nn.Parameter(codes.view(torch.int8), requires_grad=False))
                setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(scales.view(torch.float8_e8m0fnu)))
            elif storage == "plain":
                fill(getattr(experts, name), dense)
            else:
                interleaved = torch.stack(dense.chunk(2, 1), 2).flatten(1, 2)
                fill(getattr(experts, name), (interleaved if name == "gate_up_proj" else dense).mT)
        if storage.startswith("transposed"):
            experts.is_transposed, experts.is_concatenated = True, False
            experts._apply_gate = lambda both: megamoe.reference.swiglu(
                torch.cat([both[:, ::2], both[:, 1::2]], 1), CLAMP
            )
    assert {module.activation_clamp for module in convert(model).layers.values()} == {CLAMP}
    inputs = layer.inputs(20)
    y = first_experts(model)(*inputs)
    if storage == "mxfp4":
        assert_same_bits(y, layer.expected(inputs))
    assert testing.relative_error(y, layer.reference(inputs)) <= testing.REFERENCE_LIMIT


def with_last_gate(function):
    model = build()
    model.model.layers[-1].block_sparse_moe.experts._apply_gate = function
    return model


def clamped_on_one_side(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up.clamp(max=7)


@pytest.mark.parametrize(
    "variant", [("swiglu", 0.5, 1.702, -2.0), ("swiglu", None, 0.1, 0.0), ("swiglustep", 7.0, 1.0, 0.0)]
)
def test_the_options_of_a_gate_are_found(variant):
    *_, layer = convert(with_last_gate(lambda both: megamoe.reference.activate(both, *variant))).layers.values()
    assert (layer.activation, layer.activation_clamp, layer.activation_alpha, layer.activation_beta) == variant


@torch.no_grad()
def test_gpt_oss(device):
    model = build("gpt_oss", device, hidden_size=192, intermediate_size=320, experts_implementation="eager")
    experts = first_experts(model)
    for weights in (experts.gate_up_proj, experts.down_proj):
        weights.mT.copy_(megamoe.reference.dequantize_mxfp4(*megamoe.quantize_mxfp4(weights.mT)))
    for bias in (experts.gate_up_proj_bias, experts.down_proj_bias):
        bias.normal_()
    inputs = Layer(device, hidden=192).inputs(30)
    expected = experts(*inputs)
    convert(model)
    assert testing.relative_error(experts(*inputs), expected) <= testing.REFERENCE_LIMIT
    assert model.generate(text(device, 5), max_new_tokens=2, min_new_tokens=2).shape == (1, 7)


def with_block_fp8(size=128):
    config = transformers.FineGrainedFP8Config(weight_block_size=(size, size))
    return replace_with_fp8_linear(build("qwen3_moe"), quantization_config=config)


def test_block_fp8_experts_are_used_as_stored(device):
    model, layer = with_block_fp8().to_empty(device=device), Layer(device, storage=Storage("block_fp8"))
    for block in model.model.layers:
        for name, (codes, scales) in (("gate_up_proj", layer.w1), ("down_proj", layer.w2)):
            getattr(block.mlp.experts, name).data = codes
            getattr(block.mlp.experts, f"{name}_scale_inv").data = scales
    convert(model)
    inputs, layer.options["activation_clamp"] = layer.inputs(20), None
    assert_same_bits(model.model.layers[0].mlp.experts(*inputs), layer.expected(inputs))


@pytest.mark.parametrize("block", [(32, 32), (1, 32), None], ids=str)
@torch.no_grad()
def test_other_fp8_experts_are_used_as_stored(device, block):
    config = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt="ue8m0")
    model = replace_with_fp8_linear(build("qwen3_moe"), quantization_config=config).to_empty(device=device)
    dense = []
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            scales = model.get_parameter(f"{name}_scale_inv")
            parameter.copy_(torch.randn(parameter.shape))
            scales.copy_(2.0 ** torch.randint(-5, -2, scales.shape))
            dense.append(Fp8Dequantize(None)._dequantize_one(parameter, scales, torch.bfloat16))
    convert(model)
    inputs = Layer(device).inputs(20)
    expected = megamoe.reference.moe(*inputs, *dense[:2])
    assert testing.relative_error(first_experts(model)(*inputs), expected) <= testing.REFERENCE_LIMIT


@pytest.mark.parametrize("family", ["nemotron_h", "nemotron_h latent", "gemma4_text", "minimax_m3_vl_text"])
@torch.no_grad()
def test_ungated_latent_and_other_experts(device, family):
    model = build_family(family).to(device)
    exact = copy.deepcopy(first_experts(model)).double()
    exact.config._experts_implementation = "eager"
    layer = next(iter(convert(model, encoding="bf16").layers.values()))
    x, ids, weights = testing.random_inputs(20, layer.buffer.hidden, 4, 2, torch.Generator(device))
    error = testing.relative_error(first_experts(model)(x, ids, weights), exact(x.double(), ids, weights.double()))
    assert error <= testing.BF16_REFERENCE_LIMIT
    assert sum(each.numel() for each in first_experts(model).parameters()) == 0
    model(text(device, 5), use_cache=False)
    assert layer.recv_stats.sum() == 25 * 2


@pytest.mark.parametrize("topk", [1, 2])
@torch.no_grad()
def test_llama_4_weighs_each_experts_input(device, topk):
    model = build_family("llama4_text", num_local_experts=4, num_experts_per_tok=topk, intermediate_size_mlp=128).to(
        device
    )
    block, x = model.model.layers[0].feed_forward, Layer(device).inputs(20).x
    block.router.weight.normal_(std=0.1)
    block.shared_expert.down_proj.weight.mul_(0.25)
    exact = copy.deepcopy(block).double()
    exact.router.forward = lambda _: [part.double() for part in block.router(x)]
    convert(model, encoding="bf16", num_max_tokens_per_rank=16)
    assert testing.relative_error(block(x)[0], exact(x.double())[0]) <= testing.BF16_REFERENCE_LIMIT
    assert block.experts.gate_up_proj.numel() == 0
    assert model.generate(text(device, 5), max_new_tokens=2, min_new_tokens=2).shape == (1, 7)
    with pytest.raises(ValueError, match="already converted"):
        convert(model)


@pytest.mark.filterwarnings("error:convert rounds")
def test_rounding_that_was_not_asked_for_warns():
    with pytest.warns(UserWarning, match="to MXFP4, which costs accuracy.*encoding='bf16'"):
        convert(build())
    convert(build(), encoding="mxfp4")


def with_a_norm_after_each_expert():
    model = build()
    first_experts(model).has_post_expert_norm = True
    return model


def with_nan():
    model = build()
    model.model.layers[-1].block_sparse_moe.experts.down_proj.data[3, 5, 7] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(hidden_act="gelu"), r"layers\.0.*has the activation GELUActivation \(hidden_act='gelu'\)"),
        (lambda: build(hidden_act="prelu"), "has the activation PReLU"),
        (
            lambda: with_last_gate(clamped_on_one_side),
            r"layers\.1.*has the activation SiLUActivation in clamped_on_one_side",
        ),
        (lambda: with_block_fp8(64), r"has FP8 weights with the block size .64, 64."),
        (with_a_norm_after_each_expert, "says has_post_expert_norm=True"),
        (lambda: build_family("nemotron_h", mlp_hidden_act="relu"), "has the activation ReLU"),
        (with_nan, r"layers\.1\.block_sparse_moe\.experts: weights\[3, 5\] holds NaN"),
        (lambda: build(intermediate_size=96), r"I of .* is 96"),
        (lambda: build(device=torch.device("meta")), "is on the meta device"),
        (lambda: build("llama"), "has no module on transformers' experts interface"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, message):
    model = make()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    with pytest.raises((NotImplementedError, ValueError), match=message):
        convert(model)
    assert {name: tensor.shape for name, tensor in model.state_dict().items()} == shapes
    assert model.config._experts_implementation != "megamoe"


def test_choosing_the_implementation_without_converting():
    model = build()
    model.set_experts_implementation("megamoe")
    with pytest.raises(RuntimeError, match="has not been converted"):
        model(text(CPU, 4))


@torch.no_grad()
def split_by_megamoe(rank, device):
    model = build(device=device, eos_token_id=None)
    alone = copy.deepcopy(model)
    convert(alone)
    conversion = convert(model, dist.group.WORLD, num_max_tokens_per_rank=8, timeout_s=60)
    assert [layer.local_experts() for layer in conversion.layers.values()] == [[*range(4 * rank, 4 * rank + 4)]] * 2
    ids = text(device, (21, 3)[rank], seed=rank)
    assert_same_bits(model(ids).logits, alone(ids).logits)
    options = {"max_new_tokens": 3 + rank, "do_sample": False}
    assert torch.equal(model.generate(ids, **options, synced_gpus=True), alone.generate(ids, **options))
    conversion.destroy()


@pytest.mark.slow
def test_several_ranks_have_the_bits_of_one(device, tmp_path):
    assert exit_codes(split_by_megamoe, 2, tmp_path, device) == [0, 0]


@torch.no_grad()
def split_by_transformers(rank, folder, router):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    options = transformers.distributed.DistributedConfig(tp_size=2, enable_expert_parallel=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=options)
    alone = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="transformers has already split"):
        convert(model, dist.group.WORLD)
    renumbers = "ep_router" in model.config.base_model_ep_plan.values()  # as in transformers 5.17
    conversion, expected = convert(model, router=router), convert(alone, router=router and not renumbers)
    assert conversion.buffers[0].num_experts == 4 and conversion.routed == expected.routed
    x = torch.randn(1, 20, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    # Not the same bits: each rank rounds its part of the sum.
    assert testing.relative_error(model.model.layers[0].mlp(x), alone.model.layers[0].mlp(x)) <= 2**-7


@pytest.mark.slow
@pytest.mark.parametrize("router", [False, True])
def test_under_the_expert_parallelism_of_transformers(tmp_path, monkeypatch, router):
    build("qwen3_moe").save_pretrained(tmp_path / "model")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert exit_codes(split_by_transformers, 2, tmp_path, tmp_path / "model", router) == [0, 0]
