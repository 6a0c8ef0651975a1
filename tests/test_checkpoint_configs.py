"""The configs decide what a checkpoint's experts are, and its tensors must agree."""

import json

import megamoe
import pytest
import torch
from checkpoints import block_fp8, floating, tensors_of, write
from layers import Layer, assert_same_bits
from megamoe import testing
from megamoe.bench.models import Storage
from megamoe.checkpoint import Checkpoint, CheckpointError
from safetensors.torch import load_file, save_file
from writers import WEIGHTS, assert_loads_as, build, edit_config, with_compressed_tensors, with_transformers_fp8

CPU = torch.device("cpu")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.fixture(scope="module")
def tensors():
    return tensors_of([Layer(CPU, storage=Storage("block_fp8"))] * 2, block_fp8)


def load(path, **options):
    checkpoint = Checkpoint(path)
    experts, *sizes = checkpoint.sizes()
    with megamoe.get_symm_buffer_for_mega_moe(None, experts, 8, 2, *sizes, "cpu", token_dtype=torch.bfloat16) as buffer:
        return checkpoint.load(buffer, progress=False, **options)


def edit_tensors(folder, edit):
    tensors = edit({name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / WEIGHTS)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_routed_experts": 16}, "n_routed_experts = 16, but the layer of .* has 8 experts"),
        ({"num_experts": 8, "num_local_experts": 4}, "num_experts = 8, but also num_local_experts = 4"),
        ({"num_experts": "8"}, "num_experts = '8', where an integer"),
        ({"text_config": {"hidden_size": 512}}, "hidden_size = 512, but .* has H = 256"),
        ({"hidden_size": 256, "moe_latent_size": 128}, "moe_latent_size = 128, but"),
        ({"moe_intermediate_size": [128] * 10 + [64]}, r"moe_intermediate_size\[10\] = 64, but .* has I = 128"),
        ({"per_layer_config": {"10": {"num_experts": 4}}}, r"num_experts = 4, but the layer of layers\.10"),
        ({"num_hidden_layers": 11}, "describes 11 layers, 11 with experts, but .* no experts for layer 0"),
        ({"num_hidden_layers": 11, "moe_layers": [2]}, r"has experts in layers\.10\.ffn, but"),
        ({"num_hidden_layers": 3, "first_k_dense_replace": 2}, r"has experts in layers\.10\.ffn, but"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers = 1000000000000, where"),
        ({"text_config": "small"}, "text_config = 'small', where an object"),
        ({"hidden_act": "relu2", "swiglu_limit": None}, "'relu2' by .*, but its experts have a gate projection"),
        ({"hidden_act": "gelu_new"}, "options that do not fit 'gelu_new'"),
        ({"swiglu_limit": "10"}, "swiglu_limit = '10', where a number"),
        ({"swiglu_limit": None, "swiglu_limits": [0, 0, 7]}, "swiglu_limits = .*, which has no value for layer 10"),
        ({"moe_activation": "gelu"}, "moe_activation = 'gelu', which megamoe cannot read"),
        ({"mlp_gate_softcap": 30}, "mlp_gate_softcap = 30, which"),
        ({"routed_expert_act": "gelu"}, "routed_expert_act = 'gelu', which"),
        ({"expert_output_clip": 30}, "expert_output_clip = 30, which"),
        ({"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input = True, which"),
        ({"model_type": "muse_spark"}, "normalizes each expert's output"),
        ({"model_type": "llama4"}, "routing weight multiplies an expert's input"),
    ],
)
def test_a_config_that_disagrees_or_is_not_understood(tensors, tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        load(write(tmp_path, tensors, config=config))


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (FP8 | {"expert_dtype": "fp4"}, r"makes layers\.2\.ffn\.experts\.0\.w1 MXFP4, but .*\(F8_E4M3\)"),
        (FP8 | {"modules_to_not_convert": ["layers.10"]}, r"makes layers\.10\.ffn\.experts\.0\.w1 not quantized"),
        (FP8 | {"weight_block_size": [32, 32]}, r"is F32 \[1, 2\], but the layer is FP8 in blocks of 32 x 32"),
        (FP8 | {"weight_block_size": None}, "the layer is FP8 with a scale for each row or tensor"),
        (FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\], which megamoe cannot read"),
        (FP8 | {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        (FP8 | {"rotation": "hadamard"}, "rotation = 'hadamard', which .* would change the experts' arithmetic"),
        (FP8 | {"ignored_layers": "gate"}, "ignored_layers = 'gate', where a list"),
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_algo": "NVFP4"}, "w1 NVFP4, but"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        ({"quant_method": "gptq", "bits": 8}, "bits = 8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, "desc_act = True, .* reorders K"),
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, "group_size = 16"),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemv"}, "version = 'gemv'"),
        (compressed(**INT4, actorder="group"), "actorder = 'group'"),
        (compressed(num_bits=8, type="int"), "num_bits = 8"),
        (compressed(**INT4) | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config = "),
        (compressed(**INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config = "),
        (compressed(**INT4) | {"ignore": ["re:("]}, r"the pattern '\('"),
    ],
)
def test_a_quantization_that_disagrees_or_is_not_understood(tensors, tmp_path, quantization, message):
    with pytest.raises(CheckpointError, match=message):
        load(write(tmp_path, tensors, config={"quantization_config": quantization}))


def test_names_of_other_modules_exclude_no_expert(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    model = with_transformers_fp8(tmp_path, (128, 128))
    others = ["gate", "mlp.gate", "model.layers.1.mlp.gate", "model.layers.0", "model.layers.*.self_attn", "layers.11"]
    edit_config(tmp_path, quantization_config=FP8 | {"modules_to_not_convert": others})
    assert_loads_as(tmp_path, model, "block_fp8")


def test_two_configs_that_disagree(tensors, tmp_path):
    write(tmp_path, tensors, config={"quantization_config": {"quant_algo": "FP8_PB_WO"}})
    edit_config(tmp_path, "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(CheckpointError, match=r"128 x 128 by .*config\.json but NVFP4 by .*hf_quant_config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(tensors, tmp_path, encoding):
    file = write(tmp_path, tensors) / "config.json"
    file.write_bytes(json.dumps({"swiglu_limit": 3}, indent=1).replace("\n", "\r\n").encode(encoding))
    assert load(tmp_path)["layers.2.ffn"].activation_clamp == 3
    file.write_text('{"swiglu_limit": 3, "swiglu_limit": 5}', encoding)
    with pytest.raises(CheckpointError, match="gives swiglu_limit twice, as 3 and as 5"):
        load(tmp_path)


def test_a_layer_that_is_left_floating_and_one_that_predicts(tmp_path):
    fp8, plain = Layer(CPU, storage=Storage("block_fp8")), Layer(CPU)
    quantized, left = tensors_of([fp8] * 2, block_fp8), tensors_of([plain] * 2, floating)
    tensors = {name: each for name, each in quantized.items() if name.startswith("layers.2.")}
    for prefix in ("layers.3.", "layers.4.", "mtp.0."):
        tensors |= {prefix + name.removeprefix("layers.2."): each for name, each in left.items() if ".2.ffn" in name}
    config = {"num_hidden_layers": 4, "first_k_dense_replace": 2, "num_nextn_predict_layers": 1}
    write(tmp_path, tensors, config=config | {"quantization_config": FP8 | {"ignored_layers": ["layers.3.ffn"]}})
    checkpoint, inputs = Checkpoint(tmp_path), fp8.inputs(8)
    assert checkpoint.prediction_layers == ["layers.4.ffn", "mtp.0.ffn"]
    assert [checkpoint.encoding(name) for name in checkpoint.layers] == ["block_fp8", "bf16", "bf16", "bf16"]
    assert checkpoint.buffer_options(["layers.2.ffn"])["token_dtype"] == torch.float8_e4m3fn
    with fp8.buffer(8, **checkpoint.buffer_options()) as buffer:
        first, *others = checkpoint.load(buffer, progress=False).values()
        assert_same_bits(first(*inputs), fp8.expected(inputs))
        assert all(testing.relative_error(each(*inputs), plain.reference(inputs)) < 6e-2 for each in others)


def test_a_shared_expert_with_another_clamp_or_size(tmp_path):
    build("bailing_hybrid", share_expert_swiglu_limit_list=[3, 0]).save_pretrained(tmp_path)
    assert [layer.activation for layer in load(tmp_path).values()] == ["swiglustep", "swiglu"]
    with pytest.raises(CheckpointError, match=r"the clamp 3\.0 and the routed experts 1\.5"):
        load(tmp_path, shared_experts=True)
    edit_config(tmp_path, shared_expert_combination_strategy="average")
    with pytest.raises(CheckpointError, match="shared_expert_combination_strategy = 'average', but"):
        load(tmp_path, shared_experts=True)
    edit_config(tmp_path, shared_expert_combination_strategy="sum", shared_expert_intermediate_size=64)
    with pytest.raises(CheckpointError, match=r"has I = 128, but .* gives the shared expert 64"):
        load(tmp_path, shared_experts=True)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (256, 256), (256, 384)])
@pytest.mark.parametrize("encoding", ["bf16", "block_fp8"])
def test_transposed_stacks(tmp_path, hidden, intermediate, encoding):
    """Where H is I or 2I, one of the two stacks is square."""
    model = build("qwen3_vl_moe_text", hidden_size=hidden, moe_intermediate_size=intermediate)
    model.save_pretrained(tmp_path, save_original_format=False)
    model = model if encoding == "bf16" else with_transformers_fp8(tmp_path, (128, 128))
    edit_tensors(
        tmp_path, lambda found: {name: each.mT if ".experts." in name else each for name, each in found.items()}
    )
    assert_loads_as(tmp_path, model, encoding)


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("weight_g_idx", torch.arange(128, dtype=torch.int32) % 4, "has its K reordered"),
        ("weight_shape", torch.tensor([256, 120]), r"has the weight_shape \[256, 120\]"),
        ("weight_zero_point", torch.zeros(32, 4, dtype=torch.int32), "the config calls it symmetric"),
        ("weight_scale", torch.full((256, 4), torch.nan), "has the scale nan"),
    ],
)
def test_int4_tensors_that_the_config_rules_out(tmp_path, suffix, tensor, message):
    build("qwen3_moe").save_pretrained(tmp_path)
    with_compressed_tensors(tmp_path, INT4)
    edit_tensors(
        tmp_path,
        lambda found: found | {f"model.layers.1.mlp.experts.{e}.down_proj.{suffix}": tensor.clone() for e in range(4)},
    )
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_a_shared_gate_follows_the_state_and_chunks(tmp_path):
    build("qwen2_moe").save_pretrained(tmp_path)
    checkpoint, inputs = Checkpoint(tmp_path), testing.random_inputs(20, 256, 4, 2, torch.Generator().manual_seed(0))
    options = checkpoint.buffer_options(shared_experts=True)
    with megamoe.get_symm_buffer_for_mega_moe(None, 4, 8, 2, 256, 128, "cpu", **options) as buffer:
        first, second = checkpoint.load(buffer, shared_experts=True, progress=False).values()
        gate = (inputs.x.double() @ checkpoint.read_shared_gate(checkpoint.layers[0], "cpu").double()).sigmoid().float()
        second.load_state_dict(first.state_dict())
        assert_same_bits(second.half().forward_in_chunks(*inputs), first.forward_in_chunks(*inputs, shared_gate=gate))
        with pytest.raises(TypeError, match="pass shared_gate"):
            first(megamoe.quantize_fp8(inputs.x), *inputs[1:])
