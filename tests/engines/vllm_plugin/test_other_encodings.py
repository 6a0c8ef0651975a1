"""Each encoding in vLLM's generic layer, from checkpoints that the quantization tools themselves write."""

import copy
import functools
import json
import shutil
from unittest import mock

import megamoe
import pytest
import torch
import writers
from in_process import DEVICE, configure, load, run_experts
from layers import assert_same_bits
from megamoe import testing
from megamoe.checkpoint import Checkpoint
from packers import with_vllms_packers
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms import current_platform

pytestmark = [pytest.mark.usefixtures("one_rank"), pytest.mark.filterwarnings("ignore::UserWarning:modelopt")]

KIMI = {"num_bits": 4, "strategy": "group", "group_size": 32}
AWQ = {"quant_method": "awq", "version": "gemm", "zero_point": True, "group_size": 64}
AWQ |= {"modules_to_not_convert": ["self_attn", "layers.0", "mlp.gate"]}
GPTQ = {"quant_method": "gptq", "sym": True, "desc_act": False, "group_size": 32, "checkpoint_format": "gptq_v2"}
# The family, the tool, its setting, and the encoding.
FORMS = {
    "bf16": ("glm4_moe", None, None, "bf16"),
    "int4": ("glm4_moe", "compressed-tensors", KIMI, "int4"),
    "int4 by 128": ("qwen3_moe", "compressed-tensors", "W4A16", "int4"),
    "int4 with zero points": ("qwen3_moe", "compressed-tensors", "W4A16_ASYM", "int4"),
    "awq": ("qwen3_moe", "packers", AWQ, "int4"),
    "gptq": ("qwen3_moe", "packers", GPTQ, "int4"),
    "gptq by row": ("qwen3_moe", "packers", GPTQ | {"group_size": -1}, "int4"),
    "nvfp4 that divides": ("qwen3_moe", "compressed-tensors", "NVFP4", "nvfp4"),
    "nvfp4": ("glm4_moe", "modelopt", "NVFP4_DEFAULT_CFG", "nvfp4"),
    "fp8 by row": ("qwen3_moe", "compressed-tensors", "FP8_DYNAMIC", "row_fp8_bf16"),
    "fp8 by tensor": ("qwen3_moe", "compressed-tensors", "FP8", "row_fp8_bf16"),
    "fp8 from modelopt": ("qwen3_moe", "modelopt", "FP8_DEFAULT_CFG", "row_fp8_bf16"),
    "mxfp8": ("qwen3_moe", "compressed-tensors", "MXFP8", "mxfp8_bf16"),
    "mxfp8 from modelopt": ("qwen3_moe", "modelopt", "MXFP8_DEFAULT_CFG", "mxfp8_bf16"),
    "geglu": ("gemma4_text", None, None, "bf16"),
    "relu2": ("nemotron_h", "modelopt", "NVFP4_DEFAULT_CFG", "nvfp4"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Only the routed experts are quantized, since vLLM's CPU build has no kernels for the rest."""

    @functools.cache
    def write(form):
        family, tool, setting, _ = FORMS[form]
        folder, model = tmp_path_factory.mktemp("model"), writers.build(family)
        if tool == "modelopt":
            return folder, writers.with_model_optimizer(folder, model, setting, only_routed_experts=True)
        model.save_pretrained(folder)
        if tool == "packers":
            return folder, with_vllms_packers(folder, setting)
        if tool:
            model = writers.with_compressed_tensors(folder, setting, ["re:.*shared_experts"])
            quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
            writers.edit_config(folder, quantization_config=quantization | {"ignore": [r"re:(?!.*\.experts\b)"]})
        return folder, model

    return write


@pytest.fixture(autouse=True)
def ungated_on_the_cpu(monkeypatch):
    """vLLM's config refuses ungated experts there, for its own kernels' sake."""
    platform = mock.Mock(wraps=current_platform, is_xpu=lambda: True)
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", platform)


def last_block(model):
    return [module for module in model.modules() if hasattr(module, "experts")][-1]


def served(model):
    return last_block(model).experts.routed_experts.quant_method.megamoe


def inputs_on(device):
    inputs = testing.random_inputs(24, 256, 4, 2, torch.Generator().manual_seed(0))
    return testing.Inputs(*(part.to(device) for part in inputs))


def output_of(model):
    return run_experts(last_block(model), inputs_on(DEVICE))


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_the_experts_match_what_the_writer_reads(written, form):
    folder, exact = written(form)
    model, exact, encoding = load(configure(folder)), copy.deepcopy(exact).double(), FORMS[form][3]
    exact.set_experts_implementation("eager")
    assert (served(model).encoding, bool(served(model).shared)) == (encoding, FORMS[form][0] == "glm4_moe")
    x, ids, weights = inputs_on("cpu")
    expected = last_block(exact).experts(x.double(), ids.long(), weights.double())
    expected += last_block(exact).shared_experts(x.double()) if served(model).shared else 0
    assert testing.relative_error(output_of(model).cpu(), expected) <= testing.BF16_REFERENCE_LIMIT
    slots = last_block(model).experts.routed_experts.get_expert_weights()
    assert all(len(each) == 4 for each in slots)


# In a layerwise reload, vLLM's loader compares compressed-tensors' static input scales on the meta device, and raises.
@pytest.mark.parametrize(
    ("form", "mode"),
    [(form, mode) for form in FORMS for mode in ("auto", "direct") if (form, mode) != ("fp8 by tensor", "auto")],
)
def test_a_reload_after_sleep_keeps_addresses_and_bits(written, monkeypatch, form, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    folder, _ = written(form)
    config = configure(folder)
    model = load(config)
    expected, addresses = output_of(model), [parameter.data_ptr() for parameter in last_block(model).parameters()]
    for name, parameter in model.named_parameters():
        if "experts" in name:
            parameter.untyped_storage().fill_(0xFF)
    with set_current_vllm_config(config):
        reload_weights(config, model, None, str(folder), True)
    assert_same_bits(output_of(model), expected)
    assert [parameter.data_ptr() for parameter in last_block(model).parameters()] == addresses


@pytest.mark.parametrize("form", FORMS)
def test_dummy_weights_give_finite_outputs(written, form):
    assert output_of(load(configure(written(form)[0], load_format="dummy"))).isfinite().all()


# With compressed-tensors, vLLM cannot open its own sharded state of the attention's scales.
@pytest.mark.parametrize("form", [form for form in FORMS if FORMS[form][1] != "compressed-tensors"])
def test_a_sharded_state_opens_again(written, tmp_path, form):
    folder, _ = written(form)
    model = load(configure(folder))
    for file in folder.glob("*config.json"):
        shutil.copy(file, tmp_path)
    ShardedStateLoader.save_model(model, str(tmp_path))
    assert_same_bits(output_of(load(configure(tmp_path, load_format="sharded_state"))), output_of(model))


def test_load_weights_alone_replaces_bf16_and_spares_what_is_packed(written):
    def load_zeros(form, suffix):
        folder, _ = written(form)
        model, tensors = load(configure(folder)), load_file(folder / writers.WEIGHTS)
        model.load_weights((name, 0 * each) for name, each in tensors.items() if name.endswith(suffix))
        return output_of(model)

    assert not load_zeros("bf16", "down_proj.weight").any()
    with pytest.raises(RuntimeError, match="load_weights alone cannot replace them"):
        load_zeros("nvfp4", "down_proj.weight_scale_2")


def with_compressed_experts(folder, scheme, dtype=torch.bfloat16):
    writers.build("qwen3_moe").to(dtype).save_pretrained(folder)
    writers.with_compressed_tensors(folder, scheme)
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    writers.edit_config(folder, quantization_config=quantization | {"ignore": [r"re:(?!.*\.experts\b)"]})
    return folder


def by_megamoes_loader(folder, **options):
    sizes = {"device": DEVICE, "token_dtype": torch.bfloat16}
    with megamoe.get_symm_buffer_for_mega_moe(None, 4, 24, 2, 256, 128, **sizes) as buffer:
        *_, layer = Checkpoint(folder).load(buffer, progress=False, **options).values()
        return layer(*inputs_on(DEVICE))


@pytest.mark.parametrize("form", ["awq", "gptq", "compressed-tensors"])
def test_fp16_scales_are_kept_whole(written, tmp_path, form):
    folder = written(form)[0] if form in FORMS else with_compressed_experts(tmp_path, KIMI, torch.float16)
    assert_same_bits(output_of(load(configure(folder, dtype="bfloat16"))), by_megamoes_loader(folder))


def test_a_gptq_bias_is_not_dropped(written, tmp_path):
    folder = shutil.copytree(written("gptq")[0], tmp_path / "model")
    tensors = load_file(folder / writers.WEIGHTS)
    tensors["model.layers.1.mlp.experts.2.down_proj.bias"][5] = 1
    save_file(tensors, folder / writers.WEIGHTS)
    with pytest.raises(NotImplementedError, match="w2_bias is not zero"):
        load(configure(folder))


@pytest.mark.parametrize(
    ("scheme", "reason"), [("W8A16", "have 8 bits"), ({"num_bits": 4, "strategy": "channel"}, "a kernel of its own")]
)
def test_other_integers_are_refused(tmp_path, scheme, reason):
    with pytest.raises(NotImplementedError, match=reason):
        load(configure(with_compressed_experts(tmp_path, scheme)))


def test_mxfp4_on_bf16_tokens(tmp_path, monkeypatch):
    folder = with_compressed_experts(tmp_path, "MXFP4A16")
    assert served(load(configure(folder))).encoding == "mxfp4"
    monkeypatch.setenv("MEGAMOE_VLLM_MXFP4_BF16", "1")
    assert_same_bits(output_of(load(configure(folder))), by_megamoes_loader(folder, quantize="mxfp4_bf16"))


def test_mxfp8_on_either_type_of_tokens(written, monkeypatch):
    folder, _ = written("mxfp8")
    assert_same_bits(output_of(load(configure(folder))), by_megamoes_loader(folder, quantize="mxfp8_bf16"))
    monkeypatch.setenv("MEGAMOE_VLLM_MXFP8_FP8", "1")
    assert_same_bits(output_of(load(configure(folder))), by_megamoes_loader(folder))


@pytest.mark.parametrize("form", ["fp8 by row", "fp8 by tensor", "fp8 from modelopt"])
def test_fp8_by_row_on_either_type_of_tokens(written, monkeypatch, form):
    folder, _ = written(form)
    assert_same_bits(output_of(load(configure(folder))), by_megamoes_loader(folder, quantize="row_fp8_bf16"))
    monkeypatch.setenv("MEGAMOE_VLLM_ROW_FP8_FP8", "1")
    assert_same_bits(output_of(load(configure(folder))), by_megamoes_loader(folder))


@pytest.mark.parametrize(("encoding", "limit"), [("int4", 0.2), ("nvfp4", 0.2), ("row_fp8", 0.1), ("mxfp8", 0.1)])
def test_the_benchmarks_checkpoints_hold_the_rounded_bf16_weights(checkpoint, encoding, limit):
    """Four bits put about 0.1 into each of an expert's three matrices."""
    plain, rounded = (load(configure(checkpoint(f"qwen3-{each}"))) for each in ("bf16", encoding))
    assert (served(plain).encoding, served(rounded).encoding) == ("bf16", encoding.replace("fp8", "fp8_bf16"))
    assert 0 < testing.relative_error(output_of(rounded), output_of(plain)) < limit
