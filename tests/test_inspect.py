"""`megamoe inspect`."""

import json
import shlex

import megamoe
import pytest
from megamoe.__main__ import main
from megamoe.checkpoint import Checkpoint
from writers import FAMILIES, build, edit_config, with_compressed_tensors, with_transformers_fp8

SIZES = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 12, "num_experts_per_tok": 2}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["inspect", *map(str, arguments)]) == status
        out, error = capsys.readouterr()
        return error or (json.loads(out) if "--json" in arguments else out)

    return run


def assert_describes(facts, folder):
    checkpoint, kinds = Checkpoint(folder), facts["layer_kinds"]
    assert (facts["experts"], facts["hidden"], facts["intermediate"]) == checkpoint.sizes()
    assert (facts["encoding"], facts["topk"], facts["exact"]) == (checkpoint.encoding(), checkpoint.topk(), True)
    fuses = bool(facts["shared_expert"] and facts["shared_expert"]["fusable"])
    sizes = facts["experts"], 16, facts["topk"], facts["hidden"], facts["intermediate"]
    with megamoe.get_symm_buffer_for_mega_moe(
        None, *sizes, "cpu", **checkpoint.buffer_options(shared_experts=fuses)
    ) as buffer:
        layers = list(checkpoint.load(buffer, shared_experts=fuses, progress=False).values())
        assert facts["memory"]["buffer_bytes"] == buffer.num_bytes
    by_number = sorted(
        (number, kind["activation"], kind["activation_clamp"]) for kind in kinds for number in kind["layers"]
    )
    assert [each[1:] for each in by_number] == [(layer.activation, layer.activation_clamp) for layer in layers]
    for key, prefixes in (("routed_bytes", ("l1", "l2")), ("shared_bytes", ("shared_l",)))[: 1 + fuses]:
        held = (
            each
            for layer in layers
            for name, each in layer.named_buffers()
            if name.startswith(prefixes) and "bias" not in name
        )
        assert facts["memory"][key] == sum(each.nbytes for each in held)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_says_what_loading_gives(inspect, tmp_path, family):
    build(family).save_pretrained(tmp_path)
    assert_describes(inspect(tmp_path, "--json", "--ranks", 1, "--num-max-tokens-per-rank", 16), tmp_path)


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "NVFP4", "MXFP4A16", "FP8_DYNAMIC", (128, 128), (32, 32)], ids=str)
def test_it_says_so_in_each_encoding(inspect, tmp_path, scheme):
    build("deepseek_v3").save_pretrained(tmp_path)
    if isinstance(scheme, str):
        with_compressed_tensors(tmp_path, scheme, ["re:.*shared_experts"])
    else:
        with_transformers_fp8(tmp_path, scheme, "ue8m0")
    assert_describes(inspect(tmp_path, "--json", "--ranks", 1, "--num-max-tokens-per-rank", 16), tmp_path)


def test_the_command_keeps_a_path_as_text(inspect, tmp_path):
    folder = tmp_path / "my $(model); 'one'"
    folder.mkdir()
    edit_config(folder, **SIZES, num_hidden_layers=5, mlp_only_layers=[2], quantization_config=FP8)
    words = ["MEGAMOE_VLLM=1", "vllm", "serve", str(folder), "--data-parallel-size", "6", "--enable-expert-parallel"]
    facts, text = inspect(folder, "--json"), inspect(folder / "config.json")
    assert shlex.split(facts["command"]) == words
    assert all(part in text for part in ("0-1, 3-4", "12 experts, 2 a token", "exactly as published", facts["command"]))
    assert inspect(folder, "--json", "--ranks", 3)["memory"]["routed_bytes"] == 2 * facts["memory"]["routed_bytes"]


def test_model_optimizer_over_an_fp8_model(inspect, tmp_path):
    layers = {"layers.1.ffn.experts": {"quant_algo": "NVFP4"}}
    own = {"model_type": "deepseek_v4", "expert_dtype": "fp4", "n_shared_experts": 1, "num_hidden_layers": 2}
    edit_config(tmp_path, **SIZES, **own, quantization_config=FP8)
    edit_config(
        tmp_path, "hf_quant_config.json", quantization={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    )
    found = [
        (kind["encoding"], kind["shared_expert"]["encoding"]) for kind in inspect(tmp_path, "--json")["layer_kinds"]
    ]
    assert found == [("mxfp4", "block_fp8"), ("nvfp4", "block_fp8")]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "llama4"}, "multiplies an expert's input"),
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"moe_intermediate_size": 100}, "is 100"),
        ({"num_experts_per_tok": 100}, "num_topk is 100"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method = 'hqq'"),
    ],
)
def test_a_refusal_still_gives_the_sizes(inspect, tmp_path, config, reason):
    edit_config(tmp_path, **SIZES | config)
    facts = inspect(tmp_path, "--json", status=1)
    assert (facts["experts"], facts["exact"], facts["command"]) == (12, False, None)
    assert reason in facts["refusals"][0]
    assert reason in inspect(tmp_path, status=1)


@pytest.mark.parametrize(
    ("quantization", "is_served"),
    [
        ({"quant_method": "awq"}, True),
        ({"quant_method": "awq", "group_size": 96}, False),
        ({"quant_method": "gptq", "sym": True}, True),
        ({"quant_method": "gptq", "sym": False}, False),
    ],
)
def test_no_command_is_given_that_would_be_refused(inspect, tmp_path, quantization, is_served):
    edit_config(tmp_path, **SIZES, quantization_config={"bits": 4, "group_size": 128} | quantization)
    facts = inspect(tmp_path, "--json")
    assert (facts["encoding"], facts["exact"], bool(facts["command"])) == ("int4", True, is_served)


def test_float16_is_not_exact(inspect, tmp_path):
    edit_config(tmp_path, **SIZES, torch_dtype="float16")
    assert not inspect(tmp_path, "--json")["exact"]
    assert "quantize='bf16'" in inspect(tmp_path)


def test_mistakes(inspect, tmp_path):
    assert "does not exist" in inspect(tmp_path / "nowhere", status=2)
    assert "has no config.json" in inspect(tmp_path, status=2)
    edit_config(tmp_path, hidden_size=512)
    assert "has none of n_routed_experts" in inspect(tmp_path, status=2)
    edit_config(tmp_path, **SIZES)
    assert "--ranks is 8; use a divisor of the 12 experts" in inspect(tmp_path, "--ranks", 8, status=2)
