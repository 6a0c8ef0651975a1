"""The checkpoint loader."""

import megamoe
import pytest
import torch
from checkpoints import INDEX, NUMBERS, block_fp8, deepseek, deepseek_shared, floating, kimi, tensors_of, write
from layers import CLAMP, Layer, assert_same_bits
from megamoe import reference, testing
from megamoe.bench.models import VARIANTS, Storage
from megamoe.checkpoint import Checkpoint, CheckpointError, Sizes
from megamoe.formats.table import ENCODINGS

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def layers():
    return [Layer(CPU, seed=number) for number in NUMBERS]


def load(path, layer, **options):
    with layer.buffer(8) as buffer:
        return Checkpoint(path).load(buffer, progress=False, **options)


def assert_holds(module, layer, experts):
    for got, expected in zip((*module.l1_weights, *module.l2_weights), (*layer.l1, *layer.l2), strict=True):
        assert_same_bits(got.cpu(), expected[list(experts)])


@pytest.mark.parametrize("form", ["index", "shards alone", "folder", "file"])
@pytest.mark.parametrize(
    ("store", "prefix"), [(deepseek, "layers.{}.ffn"), (kimi, "language_model.model.layers.{}.block_sparse_moe")]
)
def test_each_rank_gets_its_experts(device, layers, tmp_path, store, prefix, form):
    write(tmp_path, tensors_of(layers, store, prefix), sharded=form in ("index", "shards alone"))
    if form == "shards alone":
        (tmp_path / INDEX).unlink()
    checkpoint = Checkpoint(tmp_path / "model.safetensors" if form == "file" else tmp_path)
    assert checkpoint.layers == [prefix.format(number) for number in NUMBERS]
    assert checkpoint.sizes() == Sizes(8, 256, 128)
    with Layer(device).ranks(2, 8) as ranks:
        for buffer in ranks.buffers:
            for module, layer in zip(checkpoint.load(buffer).values(), layers, strict=True):
                assert module.activation_clamp == CLAMP
                assert_holds(module, layer, range(4 * buffer.rank, 4 * buffer.rank + 4))


def test_a_rank_needs_no_file_of_another_and_rank_0_shows_progress(layers, tmp_path, capsys):
    write(tmp_path, tensors_of(layers))
    with layers[0].ranks(2, 8) as ranks:
        Checkpoint(tmp_path).load(ranks.buffers[0])
        assert "8/8" in capsys.readouterr().err
        for file in ("0-False", "0-True", "rest"):
            (tmp_path / f"{file}.safetensors").unlink()
        assert_holds(Checkpoint(tmp_path).load(ranks.buffers[1])["layers.10.ffn"], layers[1], range(4, 8))
        assert capsys.readouterr().err == ""


def test_redundant_slots_and_chosen_layers(layers, tmp_path):
    checkpoint, placement = Checkpoint(write(tmp_path, tensors_of(layers))), [7, *range(8), 7]
    inputs = layers[1].inputs(8)
    with layers[1].buffer(8, num_slots=10) as buffer:
        (module,) = checkpoint.load(buffer, ["layers.10.ffn"], placement=placement).values()
        assert_same_bits(module(*inputs), layers[1].expected(inputs))
        with pytest.raises(CheckpointError, match=r"num_experts=8.*num_experts=10"):
            checkpoint.load(buffer)
    l1 = checkpoint.read_experts("layers.2.ffn", [5, 1], "cpu").l1_weights
    assert_same_bits(l1[0], layers[0].l1[0][[5, 1]])
    with pytest.raises(ValueError, match=r"an expert of layers\.2\.ffn is 8"):
        checkpoint.read_experts("layers.2.ffn", [8], "cpu")
    with pytest.raises(ValueError, match=r"layer is 'layers\.3\.ffn'"):
        checkpoint.sizes("layers.3.ffn")


@pytest.mark.parametrize(
    "stacked", [None, ("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")]
)
def test_floating_experts_are_rounded_only_on_request(layers, tmp_path, stacked):
    layer, name = layers[0], "model.layers.2.block_sparse_moe"
    dense = [reference.dequantize_mxfp4(*pair).bfloat16() for pair in (layer.w1, layer.w2)]
    if stacked:
        tensors = {f"{name}.{part}": weights for part, weights in zip(stacked, dense, strict=True)}
    else:
        tensors = tensors_of(layers, floating, name.replace("2", "{}"), ("gate_proj", "up_proj", "down_proj"))
    write(tmp_path, tensors)
    with pytest.raises(CheckpointError, match=r"safetensors is BF16, .* with token_dtype=torch.bfloat16"):
        load(tmp_path, layer)
    exact = Checkpoint(tmp_path).read_experts(name, [3, 1], "cpu")
    assert all(torch.equal(got, weights[[3, 1]]) for got, weights in zip(exact, dense, strict=False))
    rounded = Layer(CPU)
    rounded.set_weights(*map(megamoe.quantize_mxfp4, dense))
    with pytest.warns(UserWarning, match="quantize=True rounds .* to MXFP4, which costs accuracy. To run BF16"):
        assert_holds(load(tmp_path, layer, quantize=True)[name], rounded, range(8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_quantize_takes_an_encodings_name(layers, tmp_path, encoding):
    checkpoint, inputs = Checkpoint(write(tmp_path, tensors_of(layers, floating))), layers[0].inputs(8)
    with layers[0].buffer(8, **checkpoint.buffer_options(quantize=encoding)) as buffer:
        module = checkpoint.load(buffer, quantize=encoding, progress=False)["layers.2.ffn"]
        assert megamoe.encoding_of(module.l1_weights) == megamoe.encoding_of(module.l2_weights) == encoding
        assert testing.relative_error(module(*inputs), layers[0].reference(inputs)) < 0.25


def test_quantize_on_what_is_quantized_or_has_more_bits(layers, tmp_path):
    checkpoint = Checkpoint(write(tmp_path, tensors_of(layers)))
    assert checkpoint.encoding(quantize="mxfp4_bf16") == "mxfp4_bf16"
    with pytest.warns(UserWarning, match="quantize='block_fp8' does nothing: .* stay mxfp4"):
        assert_holds(load(tmp_path, layers[0], quantize="block_fp8")["layers.2.ffn"], layers[0], range(8))
    with pytest.raises(ValueError, match="quantize is 'fp8'; use 'mxfp4' or"):
        load(tmp_path, layers[0], quantize="fp8")
    write(tmp_path, {name: tensor.half() for name, tensor in tensors_of(layers, floating).items()})
    with pytest.raises(CheckpointError, match=r"is torch\.float16, .* pass quantize='bf16'"):
        Checkpoint(tmp_path).read_experts("layers.2.ffn", [0], "cpu")


def test_a_missing_shard(layers, tmp_path):
    (write(tmp_path, tensors_of(layers)) / "1-True.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"1-True\.safetensors is missing.*layers\.2\.ffn\.experts\.4\.w1\.scale"):
        load(tmp_path, layers[0])


def test_a_missing_shard_with_no_index(layers, tmp_path):
    write(tmp_path, tensors_of(layers)).joinpath(INDEX).unlink()
    for number, file in enumerate(sorted(tmp_path.glob("*.safetensors")), 1):
        file.rename(tmp_path / f"model-{number:05}-of-00005.safetensors")
    assert Checkpoint(tmp_path).sizes().num_experts == 8
    assert_holds(load(tmp_path / "model-00001-of-00005.safetensors", layers[0])["layers.2.ffn"], layers[0], range(8))
    (tmp_path / "model-00003-of-00005.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks model-00003-of-00005\.safetensors"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (-100, r"is truncated: it ends after \d+ of \d+ bytes, within layers\.2\.ffn\.experts\.7\.w3\.\w+"),
        (100, "is truncated: it ends after 100 bytes, within its header"),
        (0, "is truncated: it ends after 0 bytes"),
    ],
)
def test_a_truncated_file(layers, tmp_path, sharded, keep, message):
    file = write(tmp_path, tensors_of(layers), sharded) / ("1-False.safetensors" if sharded else "model.safetensors")
    file.write_bytes(file.read_bytes()[:keep])
    needed = r".*experts\.4\.w1\.weight cannot be read" if sharded else ""
    with pytest.raises(CheckpointError, match=f"{file.name} {message}{needed}"):
        load(tmp_path, layers[0])


NAME = "layers.10.ffn.experts.5.w3"
CODES, SCALES = torch.zeros(128, 128, dtype=torch.int8), torch.zeros(128, 8, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("scale", None, f"is not in .*{INDEX}"),
        ("weight_scale_2", torch.ones(1), "in .*1-True.safetensors is in no layout that megamoe knows"),
        ("lora_A.weight", torch.ones(128), "in .*1-False.safetensors is in no layout"),
        ("weight", CODES[:64], r"in .*1-False.safetensors is I8 \[64, 128\].*\[128, 128\]"),
        ("weight", CODES.to(torch.float8_e4m3fn), "in .*1-False.safetensors is F8_E4M3"),
        ("scale", SCALES.to(torch.float8_e4m3fn), "in .*1-True.safetensors is F8_E4M3"),
        ("scale", SCALES + 255, "in .*1-True.safetensors has the scale byte 255"),
    ],
)
def test_a_wrong_tensor(layers, tmp_path, suffix, tensor, message):
    tensors = tensors_of(layers) | {f"{NAME}.{suffix}": tensor}
    write(tmp_path, {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(CheckpointError, match=f"{NAME}.{suffix} {message}"):
        load(tmp_path, layers[0])


def test_an_index_from_another_revision(layers, tmp_path):
    index = write(tmp_path, tensors_of(layers)) / INDEX
    index.write_text(index.read_text().replace("1-True", "0-True"))
    with pytest.raises(CheckpointError, match=r"experts\.4\.w1\.scale is not in .*0-True\.safetensors"):
        load(tmp_path, layers[0])


def scaled_by_row(name, codes, scales):
    values = torch.zeros(len(codes), 2 * codes.shape[1]).to(torch.float8_e4m3fn)
    return {f"{name}.weight": values, f"{name}.weight_scale": torch.ones(len(codes), 1)}


@pytest.mark.parametrize("model", ["v3", "v4"])
def test_block_fp8_and_shared_experts(device, tmp_path, model):
    layer = Layer(device, storage=Storage("block_fp8" if model == "v3" else "mxfp4", "block_fp8"))
    if model == "v3":
        stems = ("gate_proj", "up_proj", "down_proj")
        tensors = tensors_of([layer] * 2, block_fp8, "model.layers.{}.mlp", stems, store_shared=block_fp8)
    else:
        for name, (codes, scales) in layer.stored_shared.items():
            scales.copy_(scales.to(torch.float8_e8m0fnu))
            layer.options[name] = megamoe.pack_weights((codes, scales), gated="l1" in name)
        tensors = tensors_of([layer] * 2, store_shared=deepseek_shared)
    checkpoint, inputs = Checkpoint(write(tmp_path, tensors)), layer.inputs(8)
    assert checkpoint.sizes() == Sizes(8, 256, 128)
    with layer.ranks(2, 8) as ranks:
        modules = [checkpoint.load(buffer, shared_experts=True)[checkpoint.layers[1]] for buffer in ranks.buffers]
        outputs = ranks.run(lambda buffer: modules[buffer.rank](*inputs))
        assert checkpoint.load(ranks.buffers[0])[checkpoint.layers[0]].shared_l1_weights is None
    assert_same_bits(outputs[1], layer.expected(inputs))


def test_a_shared_expert_that_is_floating_wide_or_missing(layers, tmp_path_factory):
    def written(tensors):
        return write(tmp_path_factory.mktemp("checkpoint"), tensors)

    layer = Layer(torch.device("cpu"))
    layer.share("mxfp4", 256)
    path, inputs = written(tensors_of([layer] * 2, store_shared=floating)), layer.inputs(8)
    assert Checkpoint(path).buffer_options(shared_experts=True) == {
        "token_dtype": torch.bfloat16,
        "num_shared_experts": 2,
    }
    with pytest.raises(CheckpointError, match="has I = 256; create the buffer with num_shared_experts=2"):
        load(path, layer, shared_experts=True, quantize=True)
    with layer.buffer(8, num_shared_experts=2) as buffer:
        with pytest.warns(UserWarning, match="shared_experts to block FP8"):
            module = Checkpoint(path).load(buffer, shared_experts=True, quantize=True)["layers.2.ffn"]
        assert testing.relative_error(module(*inputs), layer.reference(inputs)) <= testing.REFERENCE_LIMIT

    routed = {name: tensor for name, tensor in tensors_of(layers).items() if "shared" not in name}
    with pytest.raises(CheckpointError, match=r"no tensor named layers\.2\.ffn\.shared_experts"):
        load(written(routed), layer, shared_experts=True)
    narrow = Layer(torch.device("cpu"), hidden=128, storage=Storage(shared="mxfp4"))
    latent = {name: part for name, part in tensors_of([narrow] * 2, store_shared=kimi).items() if "shared" in name}
    with pytest.raises(CheckpointError, match="has H = 128 and the routed experts 256"):
        load(written(routed | latent), layer, shared_experts=True)


def test_layouts_that_need_other_kernels_are_named(layers, tmp_path_factory):
    for tensors, message in [
        (tensors_of(layers, scaled_by_row), r"experts\.0\.w1\.weight_scale in .* is F32 \[128, 1\], .* \[1, 2\]"),
        ({"lm_head.weight": CODES}, r"index\.json has no routed experts.*lm_head\.weight"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load(write(tmp_path_factory.mktemp("checkpoint"), tensors), layers[0])


def test_gpt_oss(device, tmp_path):
    layer, tensors = Layer(device, hidden=192, intermediate=320, variant=VARIANTS["gpt-oss-120b"]), {}
    for stem, (codes, scales), bias in (("gate_up", layer.w1, "l1_bias"), ("down", layer.w2, "l2_bias")):
        parts = {"blocks": codes.unflatten(2, (-1, 16)), "scales": scales, "bias": layer.options[bias]}
        for suffix, part in parts.items():
            stored = torch.stack(part.chunk(2, 1), 2).flatten(1, 2) if stem == "gate_up" else part
            tensors[f"model.layers.0.mlp.experts.{stem}_proj_{suffix}"] = stored.cpu()
    checkpoint = Checkpoint(write(tmp_path, tensors, config={"swiglu_limit": 7.0}))
    assert checkpoint.sizes() == Sizes(8, 192, 320)
    inputs = [layer.inputs(9), layer.inputs(4)]
    with layer.ranks(2, 9) as ranks:
        modules = [checkpoint.load(buffer)["model.layers.0.mlp"] for buffer in ranks.buffers]
        outputs = ranks.run(lambda buffer: modules[buffer.rank](*inputs[buffer.rank]))
    assert_same_bits(outputs[1], layer.expected(inputs[1]))


def test_kimi_gets_its_activation(layers, tmp_path):
    config = {
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "swiglu_limit": None,
    }
    module = load(write(tmp_path, tensors_of(layers, kimi), config={"text_config": config}), layers[0])["layers.2.ffn"]
    assert (module.activation, module.activation_alpha, module.activation_beta) == ("situ", 4, 25)


@pytest.mark.parametrize("config", [{"text_config": {"hidden_act": "gelu"}}, {"swiglu_alpha": 1.702}])
def test_another_activation_is_not_run_as_swiglu(layers, tmp_path, config):
    write(tmp_path, tensors_of(layers, kimi), config=config)
    with pytest.raises(CheckpointError, match=r"config\.json has (the activation 'gelu'|swiglu_alpha = 1\.702)"):
        load(tmp_path, layers[0])
    modules = load(tmp_path, layers[0], activation="swiglu", activation_clamp=None)
    assert modules["layers.2.ffn"].activation_clamp is None


def test_what_is_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Checkpoint(tmp_path / "nowhere")
    with pytest.raises(CheckpointError, match=r"has no \.safetensors file"):
        Checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=r"model\.safetensors is not a valid safetensors file"):
        Checkpoint(tmp_path)
    (tmp_path / INDEX).write_text('{"weight_map": {')
    with pytest.raises(CheckpointError, match=f"{INDEX} is not valid JSON"):
        Checkpoint(tmp_path)
