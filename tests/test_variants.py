"""Other activations, biases, and sizes that end halfway through a K block."""

import math

import megamoe
import pytest
import torch
import transformers
from layers import CLAMP, PATHS, Layer, assert_same_bits, slice_inputs
from megamoe import reference, testing, unfused
from megamoe.bench.models import MODELS, STORAGE, VARIANTS, Variant
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4SparseMoeBlock
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from transformers.models.step3p7.modeling_step3p7 import Step3p7Experts

GPT_OSS = VARIANTS["gpt-oss-120b"]
ACTIVATIONS = {
    "alpha": Variant(activation_alpha=0.3),
    "beta": Variant(activation_beta=-1.5),
    "swiglustep": Variant("swiglustep", 1.5),
    "situ": Variant("situ", None, 2.0, 3.0),
    "situ with up left alone": Variant("situ", None, 1.5),
}
# These lie too near SwiGLU, or have other shapes. test_encodings.py has them in a layer.
EVERY_ACTIVATION = ACTIVATIONS | {"geglu": Variant("geglu", None), "relu2": Variant("relu2", None)}


@pytest.mark.parametrize("fast_math", [True, False])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name, fast_math):
    layer = Layer(device, variant=ACTIVATIONS[name])
    inputs = [layer.inputs(tokens, masked_ratio=0.1) for tokens in (40, 7)]
    with layer.ranks(2, 40) as ranks:
        y, _ = layer.check(ranks, inputs, fast_math=fast_math)
    # The limit could tell this activation from the plain one.
    plain = reference.moe(*inputs[0], layer.w1, layer.w2, activation_clamp=layer.options["activation_clamp"])
    assert testing.relative_error(y, plain) > 2 * testing.REFERENCE_LIMIT


@pytest.mark.parametrize("fast_math", [True, False])
@pytest.mark.parametrize("name", EVERY_ACTIVATION)
def test_each_value_of_an_activation(device, name, fast_math):
    """A row is one pair repeated, so that its own scale leaves it four bits however small it is."""
    sizes = torch.tensor([0, 0.01, 0.3, 1, 1.49, 1.6, 1.8, 2.5, 9, 11, 30, 200, 1e4], device=device)
    pairs = torch.cartesian_prod(*[torch.cat([sizes, -sizes, sizes.new_full((1,), torch.nan)])] * 2).bfloat16()
    variant = EVERY_ACTIVATION[name]
    gate_up, options = pairs[:, : 1 + variant.is_gated].repeat_interleave(64, 1), variant.keywords(0, 0, 0, None)
    counts = torch.tensor([len(pairs)], dtype=torch.int32, device=device)
    staged = unfused.swiglu(gate_up, torch.ones(len(pairs), device=device), counts, **options, fast_math=fast_math)
    got, expected = reference.dequantize_fp8(*staged.to_rows()), reference.activate(gate_up, **options)
    torch.testing.assert_close(got, expected, rtol=2**-4 + 2**-9, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
@pytest.mark.parametrize("names", [["l1_bias"], ["l2_bias"], ["l1_bias", "l2_bias"]], ids=" and ".join)
def test_biases(device, names, dtype):
    layer = Layer(device, intermediate=256, variant=Variant(biases=True))
    for name in ("l1_bias", "l2_bias"):
        layer.options[name] = (4 * layer.options[name]).to(dtype) if name in names else None
    inputs = [layer.inputs(tokens, masked_ratio=0.2) for tokens in (70, 0, 3, 21)]
    with layer.ranks(4, 70) as ranks:
        y = layer.check(ranks, inputs)[0]
    without = reference.moe(*inputs[0], layer.w1, layer.w2, activation_clamp=CLAMP)
    assert testing.relative_error(y, without) > 2 * testing.REFERENCE_LIMIT


@pytest.mark.parametrize("path", PATHS)
def test_the_second_bias_follows_the_routing_weight_and_an_unused_slot_adds_none(device, path):
    layer = Layer(device, variant=Variant(biases=True))
    layer.options["l1_bias"] = None
    bias = layer.options["l2_bias"]
    ids = torch.tensor([[3, -1], [8, -1], [5, 5]], device=device)
    weights = torch.tensor([[0.25, torch.nan], [1, 1], [1, -3]], device=device)
    with layer.buffer(3) as buffer:
        y = layer.call((torch.zeros(3, 256, dtype=torch.bfloat16, device=device), ids, weights), buffer, path)
    assert torch.equal(y, torch.stack([bias[3] / 4, 0 * bias[0], bias[5] + -3 * bias[5]]))


def test_zero_biases_change_no_bits(device):
    layer = Layer(device)
    inputs, zeros = layer.inputs(50), torch.zeros(8, 256, device=device)
    with layer.buffer(50) as buffer:
        assert_same_bits(layer.call(inputs, buffer, l1_bias=zeros, l2_bias=zeros), layer.expected(inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [1024, 1088])
def test_biases_at_every_tile_width(gpu, hidden):
    layer = Layer(gpu, experts=2, topk=1, hidden=hidden, intermediate=hidden, variant=GPT_OSS)
    for num_sms in (2, None):  # Few SMs pair their weight blocks.
        with layer.ranks(1, 256, num_sms=num_sms) as ranks:
            for tokens in (1, *range(15, 257, 16)):
                inputs = layer.inputs(tokens)
                layer.check(ranks, [inputs._replace(topk_idx=torch.ones_like(inputs.topk_idx))], sample=8)


def zero_padded(pair, halves, rows, k):
    """What a caller would otherwise have to make."""

    def pad(part, columns):
        split = part.unflatten(1, (halves, -1))
        return torch.nn.functional.pad(split, (0, columns - split.shape[3], 0, rows - split.shape[2])).flatten(1, 2)

    return pad(pair[0], k // 2), pad(pair[1], k // 32)


@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 64), (192, 128), (256, 320), (448, 192), (8256, 64)])
def test_multiples_of_64_have_the_bits_of_padded_weights(device, hidden, intermediate):
    layer = Layer(device, experts=4, hidden=hidden, intermediate=intermediate)
    inputs = [layer.inputs(tokens, masked_ratio=0.1) for tokens in (19, 2)]
    with layer.ranks(2, 19) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        y, _ = layer.check(ranks, inputs)

    wide_h, wide_i = (math.ceil(size / 128) * 128 for size in (hidden, intermediate))
    wide = Layer(device, experts=4, hidden=wide_h, intermediate=wide_i)
    wide.set_weights(zero_padded(layer.w1, 2, wide_i, wide_h), zero_padded(layer.w2, 1, wide_h, wide_i))
    wide_x = torch.nn.functional.pad(inputs[0].x, (0, wide_h - hidden))
    assert_same_bits(y, wide.expected(inputs[0]._replace(x=wide_x))[:, :hidden])


@pytest.mark.parametrize("x_sf_format", ["ue8m0", "fp32"])
def test_fp8_tokens_and_packed_scales_with_a_half_block(device, x_sf_format):
    layer = Layer(device, hidden=320, intermediate=192, variant=GPT_OSS)
    inputs = layer.inputs(21)
    x = megamoe.quantize_fp8(inputs.x, x_sf_format)
    assert testing.relative_error(reference.dequantize_fp8(*x), inputs.x) < 3e-2
    if x_sf_format == "ue8m0":
        x[1].view(torch.uint8)[:, -2:] = 255  # These scale nothing.
    words = [
        (codes, torch.nn.functional.pad(scales, (0, 2), value=255).view(torch.int32))
        for codes, scales in (layer.w1, layer.w2)
    ]
    l1, l2 = megamoe.transform_weights_for_mega_moe(*words)
    assert all(map(torch.equal, (*l1, *l2), (*layer.l1, *layer.l2)))
    with layer.buffer(32, x_sf_format=x_sf_format) as buffer:
        testing.dirty_buffer(buffer)
        testing.fill_buffer(buffer, x, inputs.topk_idx, inputs.topk_weights)
        y = torch.empty_like(inputs.x)
        megamoe.fp8_fp4_mega_moe(y, l1, l2, buffer, **layer.options)
        assert_same_bits(y, layer.call(inputs._replace(x=x), buffer, unfused.moe))
    layer.assert_matches_references(y, inputs._replace(x=x))


def test_the_gemm_alone_with_a_half_block_and_a_bias(device):
    layer = Layer(device, experts=1, topk=1, hidden=192, intermediate=320, variant=GPT_OSS)
    x, factors = torch.randn(13, 320, device=device).bfloat16(), torch.randn(13, device=device)
    counts, bias = torch.tensor([13], dtype=torch.int32, device=device), 8 * layer.options["l2_bias"]
    room = torch.full((14, 192), 7.0, dtype=torch.bfloat16, device=device)
    unfused.grouped_gemm(x, layer.l2, counts, bias=bias, bias_factors=factors, out=room[:13])
    rows = reference.dequantize_fp8(*unfused.stage_tokens(x).to_rows())
    expected = rows @ reference.dequantize_mxfp4(*layer.w2)[0].T + factors[:, None] * bias
    assert testing.relative_error(room[:13], expected) <= 3e-3 and (room[13] == 7).all()


@pytest.mark.parametrize("path", PATHS)
def test_bad_variants_are_refused(device, path):
    layer = Layer(device, hidden=192)
    inputs, bias = layer.inputs(4), torch.zeros(8, 256, device=device)
    with layer.buffer(4) as buffer:
        for options, message in [
            ({"activation": "relu"}, "use 'swiglu' or 'swiglustep' or 'situ'"),
            ({"activation": "situ"}, "activation_clamp is 10.0, but 'situ'"),
            ({"activation": "situ", "activation_alpha": 0.0}, "activation_alpha is 0.0"),
            ({"activation": "situ", "activation_beta": -1.0}, "activation_beta is -1.0"),
            ({"activation": "swiglustep", "activation_beta": 1.0}, "'swiglustep' takes only a clamp"),
            ({"activation_alpha": math.nan}, "activation_alpha is nan"),
            ({"activation_beta": "1"}, "activation_beta is '1'"),
            ({"l2_bias": bias}, r"l2_bias has shape \[8, 256\]; pass a tensor of shape \[8, 192\]"),
            ({"l1_bias": bias.int()}, "l1_bias has dtype torch.int32"),
            ({"l1_bias": bias.to("meta")}, "l1_bias is on meta"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                layer.call(inputs, buffer, path, **options)
        with pytest.raises(ValueError, match="l2_weights holds 8 experts of 256 x 128"):
            path(*inputs, Layer(device).l1, Layer(device).l2, buffer)


@pytest.mark.parametrize("model", ["gpt-oss", "step3p7", "qwen3"])
@torch.no_grad()
def test_against_the_modules_of_transformers(device, model):
    """On a GPU, at gpt-oss's own sizes."""
    hidden, intermediate, _, topk = MODELS["gpt-oss-120b"] if device.type == "cuda" else (192, 320, 0, 4)
    variant = {"gpt-oss": GPT_OSS, "step3p7": Variant("swiglustep", 1.5), "qwen3": Variant("swiglu", None)}[model]
    layer = Layer(device, 8, topk, hidden, intermediate, variant=variant)
    w1, w2 = (reference.dequantize_mxfp4(*pair).float() for pair in (layer.w1, layer.w2))
    sizes = {"hidden_size": hidden, "num_local_experts": 8, "experts_implementation": "eager"}

    def interleaved(rows):
        return torch.stack(rows.chunk(2, 1), 2).flatten(1, 2)

    if model == "gpt-oss":
        module = GptOssExperts(transformers.GptOssConfig(intermediate_size=intermediate, **sizes))
        state = {"gate_up_proj": interleaved(w1).mT, "down_proj": w2.mT, "down_proj_bias": layer.options["l2_bias"]}
        state["gate_up_proj_bias"] = interleaved(layer.options["l1_bias"])
    elif model == "qwen3":
        module = Qwen3MoeExperts(transformers.Qwen3MoeConfig(moe_intermediate_size=intermediate, **sizes))
        state = {"gate_up_proj": w1, "down_proj": w2}
    else:
        config = transformers.Step3p7TextConfig(moe_intermediate_size=intermediate, n_routed_experts=8, **sizes)
        module = Step3p7Experts(config, 0)
        module.limit = variant.activation_clamp  # Versions differ in what the second argument means.
        state = {"gate_up_proj": w1, "down_proj": w2}
    module.to(device).load_state_dict(state)
    x, ids, weights = layer.inputs(33)
    x = reference.dequantize_fp8(*megamoe.quantize_fp8(x)).bfloat16()  # Both sides get the tokens that the GEMM sees.
    inputs = x, ids, weights
    expected = module(x.float(), ids, weights)
    assert testing.relative_error(layer.reference(inputs), expected) <= 1e-4
    assert testing.relative_error(layer.expected(testing.Inputs(*inputs)), expected) <= testing.REFERENCE_LIMIT


@pytest.mark.parametrize("name", ["v3", "v4-flash"])
@torch.no_grad()
def test_against_deepseeks_blocks_in_transformers(device, name):
    """With their routers and shared experts. On a GPU, at their own sizes."""
    hidden, intermediate, _, topk = MODELS[name] if device.type == "cuda" else (256, 128, 0, 4)
    limit = None if name == "v3" else 1.5
    layer = Layer(device, 8, topk, hidden, intermediate, variant=Variant(activation_clamp=limit), storage=STORAGE[name])
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "n_routed_experts": 8}
    sizes |= {"num_experts_per_tok": topk, "experts_implementation": "eager"}
    with device:
        if name == "v3":
            block = DeepseekV3MoE(transformers.DeepseekV3Config(n_group=1, topk_group=1, **sizes))
        else:
            block = DeepseekV4SparseMoeBlock(transformers.DeepseekV4Config(swiglu_limit=limit, **sizes), -1)
    stored = layer.w1, layer.w2, *layer.stored_shared.values()
    w1, w2, (shared_w1,), (shared_w2,) = (reference.dequantize_weights(*pair).float() for pair in stored)
    block.experts.load_state_dict({"gate_up_proj": w1, "down_proj": w2})
    parts = zip(("gate", "up", "down"), (*shared_w1.chunk(2), shared_w2), strict=True)
    block.shared_experts.load_state_dict({f"{part}_proj.weight": weights for part, weights in parts})
    block.gate.weight.normal_(std=hidden**-0.5)

    routing = []
    block.experts.register_forward_pre_hook(lambda module, arguments: routing.extend(arguments[1:]))
    x = reference.dequantize_fp8(*megamoe.quantize_fp8(layer.inputs(33).x)).bfloat16()
    expected = block(x.float()[None])[0]
    inputs = testing.Inputs(x, *routing)
    assert testing.relative_error(layer.reference(inputs), expected) <= 1e-4
    assert testing.relative_error(layer.expected(inputs), expected) <= testing.REFERENCE_LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_each_model_at_its_own_sizes(gpu, name):
    hidden, intermediate, _, topk = MODELS[name]
    layer = Layer(gpu, 32, topk, hidden, intermediate, variant=VARIANTS.get(name, Variant()), storage=STORAGE.get(name))
    inputs = layer.inputs(1500, masked_ratio=0.1)
    with layer.ranks(1, 1500) as ranks:
        (expected,) = layer.check(ranks, [inputs], sample=8)
    for sizes in ([1], [130, 7], [300, 0, 1, 64, 9, 200, 33, 16]):
        rows = torch.arange(sum(sizes), device=gpu).flip(0).split(sizes)
        with layer.ranks(len(sizes), max(sizes)) as ranks:
            outputs = layer.check(ranks, [slice_inputs(inputs, part) for part in rows], sample=8)
        assert_same_bits(torch.cat(outputs), expected[torch.cat(rows)])
