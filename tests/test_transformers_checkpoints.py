"""Converting models that transformers has loaded from quantized checkpoints, against what their writers read."""

import copy
import json
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
import writers
from layers import assert_same_bits
from megamoe import testing
from megamoe.checkpoint import Checkpoint, CheckpointError
from megamoe.formats.packed import encoding_of
from megamoe.integrations.transformers import convert
from processes import exit_codes
from serving.checkpoints import Sizes, write_checkpoint
from transformers.integrations import mxfp4

IDS = torch.arange(3, 43)[None]
WITHOUT_EXPERTS = {"key_mapping": {r"\.experts\.": ".unread."}}  # As docs/transformers.md has it.


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


def compress(folder, scheme, family="qwen3_moe"):
    writers.build(family).save_pretrained(folder)
    exact = writers.with_compressed_tensors(folder, scheme, ["re:.*shared_expert"])
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    writers.edit_config(folder, quantization_config=quantization | {"ignore": [r"re:(?!.*\.experts\b)"]})
    return exact


def experts_of(model):
    return [module.experts for module in model.modules() if hasattr(module, "experts")]


@torch.no_grad()
def assert_converts_as(model, exact, encoding, /, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        conversion = convert(model, **options)
    exact = copy.deepcopy(exact).double()
    exact.set_experts_implementation("eager")
    limit = testing.BF16_REFERENCE_LIMIT if encoding.endswith(("bf16", "int4", "nvfp4")) else testing.REFERENCE_LIMIT
    x, ids, weights = testing.random_inputs(24, conversion.buffers[0].hidden, 4, 2, torch.Generator().manual_seed(0))
    for layer, ours, theirs in zip(conversion.layers.values(), experts_of(model), experts_of(exact), strict=True):
        assert encoding_of(layer.l1_weights) == encoding
        assert not any(each.numel() or each.is_meta for each in ours.parameters(recurse=False))
        assert testing.relative_error(ours(x, ids, weights), theirs(x.double(), ids.long(), weights.double())) <= limit
    assert model(IDS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("scheme", "family", "encoding", "loading"),
    [
        ("W4A16", "deepseek_v3", "int4", {}),
        ("W4A16", "mixtral", "int4", {}),  # Its modules have other names than its tensors.
        ("NVFP4", "qwen3_moe", "nvfp4", {}),
        ("MXFP4A16", "qwen3_moe", "mxfp4", {}),
        ("FP8_DYNAMIC", "qwen3_moe", "row_fp8", {}),
        ("W4A16_ASYM", "qwen3_moe", "int4", WITHOUT_EXPERTS),
        ("MXFP8A16", "qwen3_moe", "mxfp8", WITHOUT_EXPERTS),
        ("FP8_BLOCK", "deepseek_v3", "block_fp8", WITHOUT_EXPERTS),
    ],
)
def test_compressed_tensors(tmp_path, scheme, family, encoding, loading):
    exact = compress(tmp_path, scheme, family)
    assert_converts_as(load(tmp_path, **loading), exact, encoding, checkpoint=tmp_path)


@torch.no_grad()
def test_our_router_survives_the_first_call_of_compressed_tensors(tmp_path):
    """That expands the model's other weights, and wraps and unwraps every module's forward."""
    compress(tmp_path, "W4A16", "mixtral")
    model = load(tmp_path)
    assert len(convert(model, checkpoint=tmp_path, router=True).routed) == 2
    for _ in range(2):
        assert [each.dtype for each in model(IDS, output_router_logits=True).router_logits] == [torch.float32] * 2


def assert_refused_for_a_dropped_scale(model, **options):
    with pytest.raises(ValueError, match=r"experts is \d{3,} times as large as the .* pass checkpoint="):
        convert(model, **options)
    assert all(experts.down_proj.numel() and not hasattr(experts, "megamoe") for experts in experts_of(model))


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("options", [{}, {"encoding": "bf16"}, {"trainable": True}])
@pytest.mark.parametrize("dequantize", [False, True])
def test_experts_that_lost_their_global_scale_are_refused(tmp_path, dequantize, options):
    compress(tmp_path, "NVFP4")
    loading = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if dequantize else {}
    assert_refused_for_a_dropped_scale(load(tmp_path, **loading), **options)


def test_a_model_from_the_hub_is_checked_against_the_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--model", "0" * 40
    compress(repository / "snapshots" / commit, "NVFP4")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert_refused_for_a_dropped_scale(load("owner/model", local_files_only=True))


@pytest.mark.parametrize(
    ("scheme", "family"),
    [("W4A16", "mixtral"), ("MXFP4A16", "qwen3_moe"), ("FP8_DYNAMIC", "deepseek_v3"), ("W8A16", "qwen3_moe")],
)
def test_rightly_expanded_experts_convert_without_a_word(tmp_path, scheme, family):
    exact = compress(tmp_path / "model", scheme, family)
    assert_converts_as(load(tmp_path / "model"), exact, "bf16", encoding="bf16")
    model = load(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / "moved")
    assert_converts_as(model, exact, "bf16", encoding="bf16")


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("family", "config"), [("gpt-oss", transformers.Mxfp4Config), ("qwen3", transformers.FineGrainedFP8Config)]
)
def test_transformers_own_dequantizers_convert_without_a_word(tmp_path, family, config):
    folder = write_checkpoint(tmp_path / "model", family, Sizes(256, 128, 4, 2))
    model = load(folder, quantization_config=config(dequantize=True))
    with mock.patch.object(Checkpoint, "read_matrix", autospec=True, side_effect=Checkpoint.read_matrix) as read:
        assert_converts_as(model, copy.deepcopy(model), "bf16", encoding="bf16")
    read.assert_called_once()


def test_experts_that_were_never_read_get_a_warning(tmp_path):
    compress(tmp_path, "FP8_BLOCK")
    with pytest.warns(UserWarning, match="is unlike the block_fp8 experts in .* pass checkpoint=") as caught:
        convert(load(tmp_path, **WITHOUT_EXPERTS), encoding="bf16")
    assert [each.filename for each in caught if "unlike" in str(each.message)] == [__file__]


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "NVFP4", "MXFP4A16", "FP8", "MXFP8A16", "FP8_BLOCK"])
def test_a_matrix_has_the_values_that_its_writer_reads(tmp_path, scheme):
    [exact], checkpoint = experts_of(compress(tmp_path, scheme)), Checkpoint(tmp_path)
    [layer] = checkpoint.layers
    for projection, values in zip(
        ("gate", "up", "down"), (*exact.gate_up_proj[3].chunk(2), exact.down_proj[3]), strict=True
    ):
        torch.testing.assert_close(checkpoint.read_matrix(layer, 3, projection), values.double(), rtol=2**-7, atol=0)
    with pytest.raises(ValueError, match=r"projection is 'w2'; use one of \['gate', 'up', 'down'\]"):
        checkpoint.read_matrix(layer, 3, "w2")
    with pytest.raises(ValueError, match=r"an expert of .* is 4"):
        checkpoint.read_matrix(layer, 4, "down")


@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h latent", "granitemoe", "deepseek_v4", "gpt_oss"])
def test_other_families_are_matched_with_their_checkpoints(tmp_path, family):
    writers.build(family).save_pretrained(tmp_path)
    assert_converts_as(load(tmp_path), load(tmp_path), "bf16", checkpoint=Checkpoint(tmp_path))
    model = load(tmp_path)
    for name, weights in model.named_parameters():
        if "layers.1." in name and ("router" in name or ".gate." in name) and weights.is_floating_point():
            weights.data[0] *= 1.02
    with pytest.raises(CheckpointError, match=r"layers\.1\..* is not the model's router"):
        convert(model, checkpoint=tmp_path)
    assert all(experts.down_proj.numel() and not hasattr(experts, "megamoe") for experts in experts_of(model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:modelopt")
def test_model_optimizer(tmp_path):
    exact = writers.with_model_optimizer(tmp_path / "nvfp4", writers.build("qwen3_moe"), "NVFP4_DEFAULT_CFG", True)
    assert_converts_as(load(tmp_path / "nvfp4", **WITHOUT_EXPERTS), exact, "nvfp4", checkpoint=tmp_path / "nvfp4")
    writers.with_model_optimizer(tmp_path / "fp8", writers.build("qwen3_moe"), "FP8_DEFAULT_CFG")
    with pytest.raises(NotImplementedError, match="weight_scale, which transformers does not read"):
        convert(load(tmp_path / "fp8", **WITHOUT_EXPERTS), checkpoint=tmp_path / "fp8")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:modelopt")
@pytest.mark.parametrize("preset", ["FP8_DEFAULT_CFG", "MXFP8_DEFAULT_CFG"])
def test_model_optimizers_fp8_loads_without_its_scales(tmp_path, preset):
    exact = writers.with_model_optimizer(tmp_path, writers.build("qwen3_moe"), preset, True)
    assert_refused_for_a_dropped_scale(load(tmp_path))
    assert_converts_as(load(tmp_path), exact, Checkpoint(tmp_path).encoding(), checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("other", "message"),
    [({"moe_intermediate_size": 256}, "and the model Sizes"), ({"mlp_only_layers": [1]}, "has 0 layers")],
)
def test_another_models_checkpoint_is_refused(tmp_path, other, message):
    writers.build("qwen3_moe", **other).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        convert(writers.build("qwen3_moe"), checkpoint=tmp_path)
    with pytest.raises(TypeError, match="checkpoint is True"):
        convert(writers.build("qwen3_moe"), checkpoint=True)


def test_a_tensor_is_read_by_its_name(tmp_path):
    (model := writers.build("qwen3_moe")).save_pretrained(tmp_path)
    assert_same_bits(Checkpoint(tmp_path).read_tensor("lm_head.weight"), model.lm_head.weight.detach())
    with pytest.raises(ValueError, match=r"name is 'lm_head'; use one of Checkpoint\.tensor_names"):
        Checkpoint(tmp_path).read_tensor("lm_head")


def test_fp32_experts_need_an_encoding(tmp_path):
    writers.build("qwen3_moe").float().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="pass encoding='bf16'"):
        convert(load(tmp_path), checkpoint=tmp_path)
    assert_converts_as(load(tmp_path), load(tmp_path), "bf16", checkpoint=tmp_path, encoding="bf16")


def load_packed(folder):
    """By transformers' own quantizer. A mock stands for the Triton kernels that it would download."""
    kernels = mock.MagicMock()
    kernels.tensor_details.layout.make_default_matmul_mxfp4_w_layout.return_value = None, {}
    kernels.tensor.convert_layout = lambda *arguments, **options: SimpleNamespace()
    with (
        mock.patch("transformers.quantizers.quantizer_mxfp4.Mxfp4HfQuantizer.validate_environment"),
        mock.patch("transformers.integrations.hub_kernels.get_kernel", return_value=kernels),
    ):
        model = load(folder)
    assert all(isinstance(experts, mxfp4.Mxfp4GptOssExperts) for experts in experts_of(model))
    return model


@pytest.mark.parametrize("encoding", [None, "mxfp4_bf16"])
@torch.no_grad()
def test_packed_gpt_oss(tmp_path, encoding):
    folder = write_checkpoint(tmp_path / "model", "gpt-oss", Sizes(256, 128, 4, 2))
    model, exact = load_packed(folder), load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_converts_as(model, exact, encoding or "mxfp4", encoding=encoding)
    x = torch.randn(1, 20, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours, theirs = (each.model.layers[0].mlp(x)[0] for each in (model, exact))
    assert testing.relative_error(ours, theirs) <= testing.REFERENCE_LIMIT
    with pytest.raises(ValueError, match="already converted"):
        convert(model)


def test_packed_gpt_oss_is_left_as_it_was_if_its_folder_has_changed(tmp_path):
    model = load_packed(write_checkpoint(tmp_path / "model", "gpt-oss", Sizes(256, 128, 4, 2)))
    (tmp_path / "model").rename(tmp_path / "old")
    write_checkpoint(tmp_path / "model", "gpt-oss", Sizes(256, 128, 4, 2), seed=1)
    with pytest.raises(CheckpointError, match="is not the model's router"):
        convert(model)
    assert all(isinstance(experts, mxfp4.Mxfp4GptOssExperts) for experts in experts_of(model))
    assert len(convert(model, checkpoint=tmp_path / "old").layers) == 2


@torch.no_grad()
def on_two_ranks(rank, folder):
    alone, together = load(folder), load(folder)
    convert(alone, checkpoint=folder)
    conversion = convert(together, dist.group.WORLD, checkpoint=folder)
    assert_same_bits(together(IDS + rank).logits, alone(IDS + rank).logits)
    conversion.destroy()


@pytest.mark.slow
def test_each_rank_reads_its_own_experts(tmp_path):
    compress(tmp_path / "model", "W4A16")
    assert exit_codes(on_two_ranks, 2, tmp_path, tmp_path / "model") == [0, 0]
