"""The loader on what transformers, compressed-tensors and Model Optimizer write, against what they read."""

import pytest
from writers import (
    FAMILIES,
    assert_loads_as,
    build,
    with_compressed_tensors,
    with_model_optimizer,
    with_transformers_fp8,
)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_bf16(tmp_path, family, as_published):
    model = build(family)
    model.save_pretrained(tmp_path, save_original_format=as_published)
    assert_loads_as(tmp_path, model, "bf16")


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(
    "family", ["deepseek_v3", "deepseek_v4", "glm_moe_dsa", "minimax_m2", "mimo_v2_flash", "qwen3_moe", "step3p5"]
)
def test_block_fp8(tmp_path, family, as_published):
    build(family).save_pretrained(tmp_path, save_original_format=as_published)
    assert_loads_as(tmp_path, with_transformers_fp8(tmp_path, (128, 128)), "block_fp8")


@pytest.mark.parametrize(
    ("block", "scales", "encoding"),
    [
        ((128, 128), "ue8m0", "block_fp8"),
        ((32, 32), "ue8m0", "mxfp8"),
        ((1, 32), "ue8m0", "mxfp8"),
        (None, "float", "row_fp8"),
        (None, "ue8m0", "row_fp8"),
    ],
)
def test_other_fp8(device, tmp_path, block, scales, encoding):
    build("deepseek_v4").save_pretrained(tmp_path)
    assert_loads_as(tmp_path, with_transformers_fp8(tmp_path, block, scales), encoding, device)


@pytest.mark.parametrize(
    ("scheme", "encoding"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 32}, "int4"),
        ({"num_bits": 4, "strategy": "channel", "symmetric": False}, "int4"),
        ("W4A16", "int4"),
        ("W4A16_ASYM", "int4"),
        ("NVFP4", "nvfp4"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP8A16", "mxfp8"),
        ("FP8", "row_fp8"),
        ("FP8_DYNAMIC", "row_fp8"),
        ("FP8_BLOCK", "block_fp8"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("family", "ignore"), [("deepseek_v3", ["re:.*shared_experts.*"]), ("qwen2_moe", []), ("kimi_linear", [])]
)
def test_compressed_tensors(tmp_path, family, ignore, scheme, encoding):
    build(family).save_pretrained(tmp_path)
    assert_loads_as(tmp_path, with_compressed_tensors(tmp_path, scheme, ignore), encoding)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:modelopt")
@pytest.mark.parametrize(
    ("family", "preset", "encoding"),
    [
        *(
            (family, "NVFP4_DEFAULT_CFG", "nvfp4")
            for family in (
                "deepseek_v3",
                "glm_moe_dsa",
                "minimax_m2",
                "qwen3_moe",
                "qwen3_5_moe_text",
                "gemma4_text",
                "nemotron_h",
                "nemotron_h latent",
            )
        ),
        ("deepseek_v3", "NVFP4_EXPERTS_ONLY_CFG", "nvfp4"),
        ("qwen3_moe", "W4A16_NVFP4_CFG", "nvfp4"),
        ("nemotron_h latent", "FP8_DEFAULT_CFG", "row_fp8"),
        ("qwen3_moe", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "row_fp8"),
        ("qwen3_moe", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "block_fp8"),
        ("qwen3_moe", "MXFP8_DEFAULT_CFG", "mxfp8"),
        ("qwen3_moe", "W4A8_MXFP4_FP8_CFG", "mxfp4"),
    ],
)
def test_model_optimizer(tmp_path, family, preset, encoding):
    assert_loads_as(tmp_path, with_model_optimizer(tmp_path, build(family), preset), encoding)
