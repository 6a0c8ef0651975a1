"""BF16, INT4, NVFP4 and the further FP8s, in a whole layer. test_stored_values.py follows single weights."""

import megamoe
import pytest
import torch
from layers import PATHS, Layer, assert_same_bits, slice_inputs
from megamoe import testing
from megamoe._runtime.checks import parts_of
from megamoe.bench.models import VARIANTS, Storage, Variant
from megamoe.formats.table import ENCODINGS
from stored import FORMS, layer_in

GEGLU, RELU2 = Variant("geglu", None), Variant("relu2", None, biases=True)


@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 64), (448, 320), (1408, 192)])
@pytest.mark.parametrize("form", FORMS)
def test_a_layer(device, form, hidden, intermediate):
    layer = layer_in(form, device, hidden=hidden, intermediate=intermediate)
    inputs = [layer.inputs(tokens, masked_ratio=0.1) for tokens in (45, 2)]
    with layer.ranks(2, 45) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        y, _ = layer.check(ranks, inputs)
    assert_same_bits(y, layer.expected(inputs[0]))
    assert_same_bits(y[7:8], layer.expected(slice_inputs(inputs[0], slice(7, 8))))


@pytest.mark.parametrize("variant", [GEGLU, RELU2, VARIANTS["gpt-oss-120b"]], ids=["geglu", "relu2", "biases"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_activations_and_biases(device, encoding, variant):
    layer = Layer(device, 4, 2, 192, 320, variant=variant, storage=Storage(encoding, encoding))
    with layer.ranks(2, 40) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        for fast_math in (False, True):
            layer.check(ranks, [layer.inputs(40, masked_ratio=0.1), layer.inputs(3)], fast_math=fast_math)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_tile_width_gives_the_same_bits(gpu, form):
    layer = layer_in(form, gpu, experts=2, topk=1, hidden=1088, intermediate=1024)
    inputs = layer.inputs(700)
    inputs.topk_idx.fill_(1)
    expected = layer.expected(inputs)
    for num_sms in (2, None):
        with layer.ranks(1, 700, num_sms=num_sms) as ranks:
            for tokens in (1, *range(15, 257, 16), 700):
                (y,) = layer.check(ranks, [slice_inputs(inputs, slice(tokens))], sample=8)
                assert_same_bits(y, expected[:tokens])


@pytest.mark.parametrize("encoding", ["bf16", "nvfp4"])
def test_bf16_tokens_go_round_a_small_ring_beside_nan(device, encoding):
    layer = Layer(device, experts=4, hidden=128, storage=Storage(encoding))
    inputs = [layer.inputs(600), layer.inputs(290)]
    with layer.ranks(2, 600, ring_rows=256) as ranks:
        clean, _ = layer.check(ranks, inputs, sample=16)
        inputs[0].x[5, 9], inputs[1].x[:] = torch.inf, torch.nan
        y, _ = layer.run(ranks, inputs)
    assert not y[5].isfinite().any()
    y[5] = clean[5]
    assert_same_bits(y, clean)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("encoding", ["mxfp4", "block_fp8", "row_fp8", "mxfp8"])
def test_a_bf16_buffer_gives_the_bits_of_an_fp8_one(device, encoding, path):
    layer, between = (Layer(device, storage=Storage(name)) for name in (encoding, "bf16"))
    inputs = [layer.inputs(30), layer.inputs(5)]
    expected, expected_between = layer.expected(inputs[0]), between.expected(inputs[0])
    quantized = [part._replace(x=megamoe.quantize_fp8(part.x)) for part in inputs]
    with layer.ranks(2, 30, token_dtype=torch.bfloat16) as ranks:
        for tokens in (inputs, quantized):
            assert_same_bits(layer.run(ranks, tokens, path)[0], expected)
            assert_same_bits(between.run(ranks, inputs, path)[0], expected_between)


@pytest.mark.parametrize("encoding", ["int4", "mxfp4"])
def test_the_call_on_the_inputs_of_a_bf16_buffer(device, encoding):
    layer = Layer(device, storage=Storage(encoding))
    inputs = layer.inputs(12)
    y = torch.empty_like(inputs.x)
    with layer.buffer(20, token_dtype=torch.bfloat16) as buffer:
        assert buffer.x.dtype == torch.bfloat16 and buffer.x_sf is None
        testing.fill_buffer(buffer, *inputs)
        megamoe.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, **layer.options)
        assert_same_bits(buffer.x[:12], inputs.x)
    assert_same_bits(y, layer.expected(inputs))


@torch.no_grad()
def test_bf16_weights_are_read_in_place(device):
    layer, other = (Layer(device, seed=seed, storage=Storage("bf16")) for seed in (0, 1))
    w1, w2 = torch.nn.Parameter(layer.w1.clone()), torch.nn.Parameter(layer.w2.clone())
    assert megamoe.transform_weights_for_mega_moe(w1, w2, encoding="bf16")[0].data_ptr() == w1.data_ptr()
    inputs = layer.inputs(20)
    with layer.buffer(20) as buffer:
        module = megamoe.MegaMoE(buffer, w1, w2, **layer.options).half()
        assert_same_bits(megamoe.moe(*inputs, w1, w2, buffer, **layer.options), layer.expected(inputs))
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = module(*inputs)
        w1.copy_(other.w1), w2.copy_(other.w2)
        for y in (megamoe.moe(*inputs, w1, w2, buffer, **layer.options), module(*inputs)):
            assert_same_bits(y, other.expected(inputs))
        if device.type == "cuda":
            graph.replay()
            assert_same_bits(replayed, y)


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_module_takes_a_state_and_compiles(device, form):
    layer = layer_in(form, device, variant=RELU2 if form in ("bf16", "nvfp4") else None)
    layer.share("bf16", 64)
    inputs, options = layer.inputs(10), {k: v for k, v in layer.options.items() if not k.startswith("shared")}
    with layer.buffer(10) as buffer:
        module = megamoe.MegaMoE(buffer, encoding=layer.encoding, **options)
        module.load_state_dict(layer.module(buffer).state_dict())
        assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), layer.expected(inputs))


def test_a_module_keeps_the_layout_and_dtype_that_it_has_loaded(device):
    plain, grouped, bf16 = (layer_in(form, device) for form in ("int4", "int4-64-fp16", "bf16"))
    with plain.buffer(4) as buffer:
        module = megamoe.MegaMoE(buffer, encoding="int4")
        module.load_state_dict(plain.module(buffer).state_dict())
        with pytest.raises(ValueError, match="l1_blocks is int4_groups of 64 but the layer's is int4"):
            module.load_state_dict(grouped.module(buffer).state_dict())
        state = bf16.module(buffer).state_dict()
        with pytest.raises(TypeError, match=r"l1_blocks has dtype torch\.float32"):
            bf16.module(buffer).load_state_dict(state | {"l1_blocks": state["l1_blocks"].float()})


@pytest.mark.parametrize("form", FORMS)
def test_experts_are_replaced_and_moved(device, form):
    layer, other = (layer_in(form, device, seed=seed) for seed in (0, 1))
    inputs = layer.inputs(10)

    def expert_of(weights, expert, half=None):
        parts = [part[expert] for part in parts_of(weights)]
        parts = [part if half is None or len(part) == 1 else part.chunk(2)[half] for part in parts]
        return parts if len(parts) > 1 else parts[0]

    with layer.buffer(10) as buffer:
        module = layer.module(buffer, placement=range(4))
        for expert in range(4):
            module.replace_expert(expert, "gate", expert_of(other.w1, expert, 0))
            module.replace_expert(expert, "up", expert_of(other.w1, expert, 1))
            module.replace_expert(expert, "down", expert_of(other.w2, expert))
        assert module.move_experts([2, 0, 3, 1]) == 4
        assert_same_bits(module(*inputs), other.expected(inputs))
        for expert in range(4):
            down = megamoe.reference.dequantize_weights(*parts_of(other.w2), encoding=layer.encoding)[expert]
            module.replace_expert(expert, "down", -down.float())
        assert testing.relative_error(module(*inputs), -other.expected(inputs)) < 0.15


def test_an_ungated_expert_is_replaced_with_its_bias(device):
    layer, other = (Layer(device, 2, 1, seed=seed, variant=RELU2, storage=Storage("nvfp4")) for seed in (0, 1))
    inputs = layer.inputs(10)
    with layer.buffer(10) as buffer:
        module = layer.module(buffer)
        for expert in range(2):
            for projection, weights, bias in (("up", other.w1, "l1_bias"), ("down", other.w2, "l2_bias")):
                module.replace_expert(expert, projection, [p[expert] for p in weights], other.options[bias][expert])
        assert_same_bits(module(*inputs), other.expected(inputs))
        with pytest.raises(ValueError, match="l1_weights has no gate"):
            module.replace_expert(0, "gate", torch.zeros(128, 256))


@pytest.mark.parametrize("path", PATHS)
def test_what_does_not_belong_together_is_refused_before_anything_is_written(device, path):
    layer, fp8, ungated = (
        Layer(device, storage=Storage(name), variant=variant)
        for name, variant in (("nvfp4", None), ("mxfp4", None), ("nvfp4", RELU2))
    )
    inputs = layer.inputs(4)
    out = torch.zeros_like(inputs.x)
    with layer.buffer(4) as wide, fp8.buffer(4) as narrow:
        for x, l1, l2, buffer, options, message in [
            (inputs.x, layer.l1, layer.l2, narrow, {}, r"l1_weights is nvfp4.*token_dtype=torch\.bfloat16"),
            (megamoe.quantize_fp8(inputs.x), layer.l1, layer.l2, wide, {}, "x is FP8.*pass the BF16 rows"),
            (inputs.x, layer.l1, fp8.l2, wide, {}, "transform both with the same encoding"),
            (inputs.x, layer.l1, layer.l2, wide, {"activation": "relu2"}, "gated=False"),
            (inputs.x, ungated.l1, ungated.l2, wide, {}, "activation='relu2'"),
            (inputs.x, layer.l1, layer.l2, wide, {"activation": "geglu", "activation_clamp": 7}, "has no clamp"),
            (inputs.x, torch.zeros(8, 256, 256, device=device), layer.l2, wide, {}, r"one tensor of torch\.bfloat16"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                path(x, *inputs[1:], l1, l2, buffer, out=out, **options)
        assert not out.any()
        assert_same_bits(layer.call(inputs, wide, path), layer.expected(inputs))
    with pytest.raises(ValueError, match=r"token_dtype is torch\.float16"):
        layer.buffer(4, token_dtype=torch.float16)


@pytest.mark.parametrize("path", PATHS)
def test_ranks_whose_tokens_differ_in_type_fail(device, path):
    layers = [Layer(device, storage=Storage(name)) for name in ("bf16", "mxfp4")]
    inputs = layers[0].inputs(9)
    with layers[0].ranks(2, 9) as ranks, pytest.raises(megamoe.CallFailedError, match="token"):
        ranks.run(lambda buffer: layers[buffer.rank].call(inputs, buffer, path))
