"""Whole models, built by vLLM and read by its loaders."""

import gc
import json
import shutil
import weakref

import megamoe
import pytest
import torch
from in_process import (
    DEVICE,
    SIZES,
    assert_matches_transformers,
    block_of,
    configure,
    edited,
    load,
    run,
    run_experts,
    tokens,
)
from layers import Layer, assert_same_bits
from megamoe.formats.packed import layer_shapes
from megamoe.integrations.vllm import buffers
from safetensors.torch import load_file
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import build_model_from_processed_weights

pytestmark = pytest.mark.usefixtures("one_rank")


def served(model):
    return block_of(model).experts.routed_experts.quant_method.megamoe


@pytest.mark.parametrize(
    ("family", "sizes", "encoding", "fuses_shared"),
    [
        ("qwen3", SIZES, "block_fp8", False),
        ("minimax-m2", SIZES, "block_fp8", False),
        ("glm4", SIZES, "block_fp8", True),
        ("deepseek-v3", SIZES, "block_fp8", True),
        ("gpt-oss", SIZES._replace(hidden=320, intermediate=192), "mxfp4", False),
    ],
)
def test_a_block_matches_transformers(checkpoint, family, sizes, encoding, fuses_shared):
    config = configure(checkpoint(family, sizes))
    model, x = load(config), tokens(40, hidden=sizes.hidden)
    assert (served(model).encoding, bool(served(model).shared)) == (encoding, fuses_shared)
    assert_matches_transformers(checkpoint(family, sizes), x, run(config, block_of(model), x))


def test_gpt_oss_on_bf16_tokens(checkpoint, monkeypatch, tmp_path):
    folder, x = checkpoint("gpt-oss"), tokens(40)
    shutil.copy(folder / "config.json", tmp_path)
    ShardedStateLoader.save_model(load(configure(folder)), str(tmp_path))
    monkeypatch.setenv("MEGAMOE_VLLM_MXFP4_BF16", "1")
    model = load(config := configure(folder))
    assert served(model).encoding == "mxfp4_bf16"
    assert_matches_transformers(folder, x, run(config, block_of(model), x))
    with pytest.raises(RuntimeError, match="size of tensor"):  # It was packed for FP8 tokens.
        load(configure(tmp_path, load_format="sharded_state"))


def test_a_shared_expert_in_bf16_stays_with_vllm(checkpoint, tmp_path):
    folder = checkpoint("glm4")
    tensors = load_file(folder / "model.safetensors")
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    for name in [name for name in tensors if "shared_experts" in name and name.endswith(".weight")]:
        scales = tensors.pop(f"{name}_scale_inv").repeat_interleave(128, 0).repeat_interleave(128, 1)
        tensors[name] = (tensors[name].float() * scales).bfloat16()
        quantization["modules_to_not_convert"].append(name.removesuffix(".weight"))
    config = configure(edited(folder, tmp_path / "model", tensors, quantization_config=quantization))
    model, x = load(config), tokens(40)
    assert not served(model).shared
    assert_matches_transformers(folder, x, run(config, block_of(model), x))


def compressed(kind, weights, activations):
    group = {"targets": ["Linear"], "weights": weights | {"type": "float", "symmetric": True}, "format": kind}
    group["input_activations"] = activations and activations | {"type": "float", "dynamic": True, "symmetric": True}
    ignored = ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"]
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"0": group}, "ignore": ignored}


def test_block_fp8_from_compressed_tensors_has_the_same_bits(checkpoint, tmp_path):
    folder, x = checkpoint("glm4"), tokens(40)
    tensors = {name.removesuffix("_inv"): value for name, value in load_file(folder / "model.safetensors").items()}
    weights = {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    quantization = compressed("float-quantized", weights, {"num_bits": 8, "strategy": "group", "group_size": 128})
    configs = [configure(folder), configure(edited(folder, tmp_path / "m", tensors, quantization_config=quantization))]
    assert_same_bits(*(run(config, block_of(load(config)), x) for config in configs))


@pytest.mark.parametrize("activations", [None, {"num_bits": 8, "strategy": "token"}])
def test_mxfp4_from_compressed_tensors(checkpoint, tmp_path, activations):
    folder, x = checkpoint("qwen3"), tokens(40)
    tensors, plain = load_file(folder / "model.safetensors"), {}
    for name in [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]:
        stored = tensors.pop(name)[None], tensors.pop(f"{name}_scale_inv")[None]
        codes, scales = megamoe.quantize_mxfp4(megamoe.reference.dequantize_block_fp8(*stored))
        plain[name] = megamoe.reference.dequantize_mxfp4(codes, scales)[0].bfloat16()
        tensors |= {f"{name}_packed": codes[0], f"{name}_scale": scales[0]}
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    quantization = compressed("mxfp4-pack-quantized", weights, activations)
    config = configure(edited(folder, tmp_path / "mxfp4", tensors, quantization_config=quantization))
    plain |= {name: value for name, value in tensors.items() if "experts" not in name}
    in_bf16 = edited(folder, tmp_path / "bf16", plain, quantization_config=None)
    assert_matches_transformers(in_bf16, x, run(config, block_of(load(config)), x))


@pytest.mark.parametrize("family", ["glm4", "gpt-oss"])
def test_the_model_holds_its_experts_once(checkpoint, family):
    model = load(configure(checkpoint(family)))
    held = [p.untyped_storage().nbytes() for name, p in block_of(model).named_parameters() if "experts" in name]
    counts = [SIZES.experts, 1] if family == "glm4" else [SIZES.experts]
    shapes = [shape for count in counts for shape in layer_shapes(count, SIZES.hidden, SIZES.intermediate)]
    packed = [part.nbytes for shape in shapes for part in shape.zeros("meta", served(model).encoding)]
    biases = [2 * SIZES.experts * rows for rows in (2 * SIZES.intermediate, SIZES.hidden) if family == "gpt-oss"]
    assert sorted(held) == sorted(packed + biases)


@pytest.mark.parametrize("family", ["glm4", "gpt-oss"])
@pytest.mark.parametrize("mode", ["auto", "direct"])
def test_a_reload_keeps_addresses_and_gives_a_fresh_models_bits(checkpoint, monkeypatch, family, mode):
    """Between reloads the experts are overwritten, as after sleep at level 2."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    assert mode == envs.VLLM_RELOAD_MODE
    folders, x = [checkpoint(family, seed=seed) for seed in (0, 1)], tokens(40)
    expected = [run(config, block_of(load(config)), x) for config in map(configure, folders)]
    config = configure(folders[0])
    model = load(config)
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    for index in (1, 0):
        for name, parameter in model.named_parameters():
            if "experts" in name:
                parameter.untyped_storage().fill_(0xFF)
        with set_current_vllm_config(config):
            reload_weights(config, model, None, str(folders[index]), True)
        assert_same_bits(run(config, block_of(model), x), expected[index])
        assert {name: parameter.data_ptr() for name, parameter in model.named_parameters()} == addresses


def test_load_weights_alone_is_refused_before_it_writes_to_the_experts(checkpoint):
    config, x = configure(checkpoint("qwen3")), tokens(8)
    model = load(config)
    before, other = run(config, block_of(model), x), load_file(checkpoint("qwen3", seed=1) / "model.safetensors")
    with pytest.raises(RuntimeError, match="call the worker's reload_weights"):
        model.load_weights((name, tensor) for name, tensor in other.items() if "experts" in name)
    assert_same_bits(run(config, block_of(model), x), before)


def test_a_bad_scale_is_named_as_it_loads(checkpoint, tmp_path):
    tensors = load_file(checkpoint("qwen3") / "model.safetensors")
    tensors["model.layers.0.mlp.experts.5.down_proj.weight_scale_inv"][1, 0] = torch.inf
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.w2_weight has the scale inf at expert 5"):
        load(configure(edited(checkpoint("qwen3"), tmp_path / "model", tensors)))


@pytest.mark.parametrize("family", ["glm4", "gpt-oss"])
def test_dummy_weights_give_finite_outputs(checkpoint, family):
    config = configure(checkpoint(family), load_format="dummy")
    y = run(config, block_of(load(config)), tokens(8))
    assert y.isfinite().all() and y.any()


@pytest.mark.parametrize("family", ["glm4", "gpt-oss"])
def test_a_model_built_on_the_meta_device_takes_packed_weights(checkpoint, family):
    """The routing is the test's, since vLLM leaves its router with the selection bias that it was built with."""
    config, again, inputs = configure(checkpoint(family)), configure(checkpoint(family)), Layer(DEVICE).inputs(40)
    model = load(config)
    parameters = {name: parameter.data.clone() for name, parameter in model.named_parameters()}
    tensors = parameters | dict(model.named_buffers())
    manifest = {"tensors": {name: {"is_param": name in parameters} for name in tensors}}
    with set_current_vllm_config(again):
        built = build_model_from_processed_weights(
            again, again.model_config, "", tensors, manifest, {}, {}, again.load_config
        )
    assert_same_bits(run_experts(block_of(built), inputs), run_experts(block_of(model), inputs))


@pytest.mark.parametrize("family", ["glm4", "gpt-oss"])
def test_a_sharded_state_opens_again(checkpoint, tmp_path, family):
    config, x = configure(checkpoint(family)), tokens(40)
    model = load(config)
    shutil.copy(checkpoint(family) / "config.json", tmp_path)
    ShardedStateLoader.save_model(model, str(tmp_path))
    again = configure(tmp_path, load_format="sharded_state")
    assert_same_bits(run(again, block_of(load(again)), x), run(config, block_of(model), x))


def test_torch_compile(checkpoint):
    config = configure(checkpoint("glm4"))
    block = block_of(load(config))
    if DEVICE.type == "cpu":  # vLLM hides the layer in this operator on a GPU alone.
        block.experts._forward_entry = torch.ops.vllm.moe_forward
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (tokens(40), tokens(7)):
        assert_same_bits(run(config, compiled, x), run(config, block, x))


def test_compiled_graphs_are_not_shared_with_a_vllm_without_megamoe():
    assert envs.compile_factors()["MEGAMOE_VLLM"]


def test_layers_share_one_buffer_which_ends_with_the_model(checkpoint, monkeypatch):
    monkeypatch.setenv("MEGAMOE_VLLM_TIMEOUT_S", "12.5")
    config = configure(checkpoint("qwen3", SIZES._replace(layers=2, topk=3)))
    model = load(config)
    for layer in model.model.layers:
        run(config, layer.mlp, tokens(4))
    [buffer] = [weakref.ref(buffer) for buffer in buffers.live_buffers() if buffer.num_topk == 3]
    assert buffer().timeout_s == 12.5
    config.compilation_config.static_forward_context.clear()  # As vLLM does when it shuts down.
    del config, model, layer
    gc.collect()
    assert buffer() is None
