"""The switch, and the rule that the plug-in either serves a layer or says why not."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import sglang_on_cpu
from megamoe.integrations import sglang as plugin
from megamoe.integrations.sglang import interface
from sglang.srt.arg_groups import mega_moe_hook
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_exec, get_flags, get_lora
from sglang_on_cpu import block_of, load, route
from writers import build

pytestmark = pytest.mark.usefixtures("one_rank")

FALLBACK = "MEGAMOE_SGLANG_FALLBACK"
IN_BF16 = "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod"


@pytest.mark.parametrize(("setting", "status", "last_line"), [("", 0, "0 hooks"), ("yes", 1, "SGLANG is 'yes'")])
def test_sglang_finds_the_entry_point_and_cannot_swallow_its_error(setting, status, last_line):
    code = (
        "import sys, sglang_on_cpu; from sglang.srt.plugins import HookRegistry, load_plugins; load_plugins()\n"
        "assert 'megamoe.integrations.sglang' in sys.modules; print(len(HookRegistry._hooks), 'hooks')"
    )
    folders = [Path(sglang_on_cpu.__file__).parent, Path(__file__).parents[3] / "benchmarks", os.getenv("PYTHONPATH")]
    environment = os.environ | {"MEGAMOE_SGLANG": setting, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.returncode == status and last_line in (result.stderr if status else result.stdout).splitlines()[-1]


def test_every_hook_is_applied_and_has_its_arguments_checked():
    assert set(HookRegistry._hooks) == HookRegistry._patched < set(interface._ARGUMENTS)
    assert interface.first_change() is None
    assert mega_moe_hook.mega_moe_needs_token_budget("DeepseekV3ForCausalLM", {}, "fp8")


def test_a_changed_interface_stops_the_process(monkeypatch):
    monkeypatch.setattr(route, "is_mega_moe_experts_ready", lambda experts, phase: True)
    monkeypatch.setattr(plugin, "_take_over", plugin._take_over.__wrapped__)
    with pytest.raises(SystemExit, match=r"differ in \['phase'\]; install sglang==1.0.1"):
        plugin.register()
    monkeypatch.setenv(FALLBACK, "1")
    with pytest.warns(UserWarning, match="It serves no MoE layer"):
        plugin.register()


@pytest.fixture
def no_weights_are_read():
    with mock.patch.object(DefaultModelLoader, "_get_all_weights", side_effect=AssertionError):
        yield


@pytest.mark.usefixtures("no_weights_are_read")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: get_flags().moe.override(a2a_backend=MoeA2ABackend.NONE), "add --moe-a2a-backend megamoe"),
        (
            lambda: mock.patch(f"{IN_BF16}.get_moe_runner_backend", return_value=MoeRunnerBackend.MARLIN),
            "runner marlin",
        ),
        (lambda: mock.patch(f"{IN_BF16}.load_up_proj_weight_first", True), "ups are loaded before its gates"),
        (lambda: get_lora().override(enable_lora=True), "--enable-lora"),
        (lambda: get_exec().offload.override(cpu_offload_gb=1), "--cpu-offload-gb"),
    ],
)
def test_a_flag_that_cannot_be_served_is_named(checkpoint, change, reason):
    with change(), pytest.raises(NotImplementedError, match=f"{reason}.*{FALLBACK}=1"):
        load(checkpoint("qwen2_moe"))


def overriding(**values):
    return {"model_override_args": json.dumps(values)}


BY_TENSOR = overriding(quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})


@pytest.mark.usefixtures("no_weights_are_read")
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("qwen3", BY_TENSOR, r"Fp8MoEMethod \(no blocks of scales\)"),
        ("qwen3", {"dtype": "float16"}, "add --dtype bfloat16"),
        ("qwen3", {"load_format": "sharded_state"}, "drop --load-format"),
        ("qwen2_moe", overriding(moe_intermediate_size=100), "is 100"),
        ("mixtral", {}, "MixtralMoE runs its experts in a way of its own"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(checkpoint, family, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        load(checkpoint(family), **options)


def test_the_fallback_leaves_a_layer_as_it_was_and_says_so(checkpoint, monkeypatch, caplog):
    monkeypatch.setenv(FALLBACK, "1")
    with caplog.at_level(logging.INFO, "sglang.megamoe"), get_flags().moe.override(a2a_backend=MoeA2ABackend.NONE):
        experts = block_of(load(checkpoint("qwen2_moe"))).experts
    assert "leaves MoE layers to SGLang" in caplog.text and "serves 0 of 1 MoE layers" in caplog.text
    assert "apply" not in vars(experts.quant_method) and not route.is_mega_moe_experts_ready(experts)


def test_a_layer_that_went_round_the_plug_in_is_caught(checkpoint):
    model = load(checkpoint("qwen3"))
    del block_of(model).experts.megamoe
    with pytest.raises(NotImplementedError, match=r"model\.layers\.0\.mlp\.experts: its loader"):
        route.allocate_mega_moe_buffers(model)


def test_a_model_without_experts_gets_a_warning(tmp_path, caplog):
    build("qwen3").save_pretrained(tmp_path)
    load(tmp_path)
    assert "serves 0 of 0 MoE layers" in caplog.text
