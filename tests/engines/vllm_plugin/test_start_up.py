"""The switch, the line in the log, what is refused, and the fallback."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import megamoe
import pytest
import torch
from in_process import DEVICE, SIZES, configure, edited, load
from layers import Layer
from mega_experts import make_experts
from megamoe.integrations import vllm as plugin
from megamoe.integrations.vllm import buffers, interface, refusals, worker
from megamoe.integrations.vllm.generic_layer import ServedMethod
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as theirs
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

pytestmark = pytest.mark.usefixtures("one_rank")

FALLBACK = "MEGAMOE_VLLM_FALLBACK"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(refusals.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(refusals.logger, "propagate", False)
    monkeypatch.setattr(refusals.logger, "warning_once", refusals.logger.warning)
    monkeypatch.setattr(caplog.handler, "filters", [logging.Filter(refusals.logger.name)])
    with caplog.at_level(logging.INFO, refusals.logger.name):
        yield caplog


@pytest.fixture
def config(checkpoint):
    config = configure(checkpoint("qwen3"))
    with set_current_vllm_config(config), DEVICE:
        yield config


def make_layer(quant_config=None, **changes):
    quant_config = quant_config or Fp8Config(True, weight_block_size=[128, 128])
    sizes = {"num_experts": 8, "top_k": 2, "hidden_size": 256, "intermediate_size": 128, "prefix": "layers.0.experts"}
    return FusedMoEFactory(quant_config=quant_config, params_dtype=torch.bfloat16, **sizes | changes)


def in_bf16():
    return Fp8Config(True, weight_block_size=[128, 128], ignored_layers=["layers.0.experts"])


@pytest.mark.parametrize(("setting", "outcome"), [("", "False"), ("1", "True")])
def test_vllm_finds_the_entry_point_which_is_off_unless_asked_for(setting, outcome):
    code = (
        "from vllm.plugins import load_general_plugins; load_general_plugins(); import sys\n"
        "assert 'megamoe.integrations.vllm' in sys.modules\n"
        f"from {theirs.__name__} import DeepGemmMegaMoEExperts as Experts; print('__new__' in vars(Experts))"
    )
    environment = os.environ | {"MEGAMOE_VLLM": setting}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert outcome == (result.stderr if result.returncode else result.stdout).splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("MEGAMOE_VLLM", "yes"), (FALLBACK, "true"), *(("MEGAMOE_VLLM_TIMEOUT_S", bad) for bad in ("0", "nan", "60s"))],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setattr(plugin, "take_over", plugin.take_over.__wrapped__)
    monkeypatch.setenv("MEGAMOE_VLLM", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; set it to"):
        plugin.register()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.delattr(RoutedExperts, "_get_quant_method"), "has no .*_get_quant_method"),
        (lambda patch: patch.setattr(theirs, "MegaMoEActivation", lambda name, clamp, alpha, beta, gamma: 0), "gamma"),
    ],
)
def test_a_vllm_whose_interface_has_changed(monkeypatch, change, message):
    assert interface.first_change() is None
    change(monkeypatch)
    with pytest.raises(RuntimeError, match=rf"{message}.*install vllm==0\.35\.0, or set {FALLBACK}=1"):
        plugin.take_over.__wrapped__()
    monkeypatch.setenv(FALLBACK, "1")
    with pytest.warns(UserWarning, match="It serves no MoE layer"):
        plugin.take_over.__wrapped__()


def test_the_method_that_v41_chooses_on_hopper(config, monkeypatch):
    quant_config = Mxfp4Config()
    monkeypatch.setattr(quant_config, "get_quant_method", lambda layer, prefix: MarlinMxfp4MoEMethod(layer.moe_config))
    layer = make_layer(quant_config).routed_experts
    assert layer.quant_method.megamoe.encoding == "mxfp4" and layer.w13_weight.shape == (8, 256, 128)


class Rescaling(RoutedExperts):
    def forward_modular(self, *arguments, **options):
        return 2 * super().forward_modular(*arguments, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_config": in_bf16(), "activation": "swigluoai"}, "rows alternate, .* not bf16"),
        ({"quant_config": Fp8Config(True, weight_block_size=[32, 32])}, r"blocks of \[32, 32\]"),
        ({"activation": "gelu"}, "its activation is gelu"),
        ({"activation": "swigluoai"}, "rows alternate"),
        ({"apply_router_weight_on_input": True}, "weights an expert's input"),
        ({"num_experts": 64, "top_k": 40}, "num_topk is 40"),
        ({"routed_experts_cls": Rescaling}, "Rescaling changes vLLM's layer"),
    ],
)
def test_generic_layers_that_it_would_get_wrong(config, changes, message):
    with pytest.raises(NotImplementedError, match=rf"cannot serve layers\.0\.experts: .*{message}.*{FALLBACK}=1"):
        make_layer(**changes)


class Rewriting(theirs.DeepGemmMegaMoEExperts):
    def _load_weight(self, *arguments):
        raise AssertionError


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_format": theirs.MEGA_MOE_NVFP4}, "has nvfp4 experts"),
        ({"hidden_size": 2848}, "hidden_size of .* is 2848"),
        ({"create": Rewriting}, "Rewriting changes vLLM's layer"),
    ],
)
def test_mega_layers_that_it_would_get_wrong(config, changes, message):
    with pytest.raises(NotImplementedError, match=f"{message}.*{FALLBACK}=1"):
        make_experts(config, **changes)


@pytest.mark.parametrize("is_mega", [False, True])
@pytest.mark.parametrize(
    ("part", "name", "value", "remedy"),
    [
        (None, "lora_config", LoRAConfig(), "drop --enable-lora"),
        ("model_config", "dtype", torch.float16, "add --dtype bfloat16"),
        ("parallel_config", "enable_elastic_ep", True, "drop --enable-elastic-ep"),
        ("kernel_config", "monokernel", True, "drop --monokernel"),
    ],
)
def test_engines_that_it_would_get_wrong(config, is_mega, part, name, value, remedy):
    setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(NotImplementedError, match=remedy):
        make_experts(config) if is_mega else make_layer()


def test_the_fallback_leaves_those_layers_alone_to_vllm(config, monkeypatch, log):
    monkeypatch.setenv(FALLBACK, "1")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(theirs, "check_deep_gemm_mega_moe_supported", lambda *arguments: None)
        unquantized = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
        monkeypatch.setattr(f"{unquantized}.select_unquantized_moe_backend", lambda **options: (None, None))
    plain, served = make_layer(in_bf16(), activation="gelu"), make_layer(prefix="layers.1.experts")
    assert not isinstance(plain.routed_experts.quant_method, ServedMethod)
    assert plain.routed_experts.w13_weight.dtype == torch.bfloat16
    config.lora_config = LoRAConfig()
    mega = make_experts(config)
    assert type(mega) is theirs.DeepGemmMegaMoEExperts and mega.w13_weight.shape == (8, 256, 128)
    worker.report(config, [plain, served, mega])
    unquantized, lora, line = log.messages
    assert "activation is gelu" in unquantized and "LoRA" in lora and "in 1 of 3 MoE layers" in line

    monkeypatch.delenv(FALLBACK)
    with pytest.raises(NotImplementedError, match=r"layers\.0\.experts: the model or another plug-in"):
        worker.report(config, [plain, served])


def test_a_model_with_no_layer_to_serve(config, log, checkpoint, tmp_path):
    with pytest.raises(NotImplementedError, match="Linear: its experts are in neither"):
        worker.report(config, [torch.nn.Linear(1, 1)])
    folder = edited(checkpoint("qwen3"), tmp_path / "dense", num_experts=0, num_local_experts=0)
    dense = configure(folder, enable_expert_parallel=False)
    worker.report(dense, [torch.nn.Linear(1, 1)])
    assert [(record.levelname, record.message) for record in log.records] == [
        ("WARNING", "MEGAMOE_VLLM is 1, but megamoe serves 0 of 0 MoE layers.")
    ]


def test_bf16_tokens_are_not_asked_for_in_vain(config, monkeypatch, log):
    monkeypatch.setenv("MEGAMOE_VLLM_MXFP4_BF16", "1")
    worker.report(config, [make_layer()])
    assert "MEGAMOE_VLLM_MXFP4_BF16 is 1, but megamoe serves no MXFP4 experts." in log.messages
    with pytest.raises(NotImplementedError, match="MXFP4_BF16 is for vLLM's other layer"):
        make_experts(config)


def test_fp8_tokens_are_not_asked_for_in_vain(config, monkeypatch, log):
    monkeypatch.setenv("MEGAMOE_VLLM_MXFP8_FP8", "1")
    worker.report(config, [make_layer()])
    assert "MEGAMOE_VLLM_MXFP8_FP8 is 1, but megamoe serves no MXFP8 experts." in log.messages


def test_a_worker_logs_one_line_and_raises_after_a_failed_step(checkpoint, monkeypatch, log):
    config = configure(checkpoint("glm4", SIZES._replace(layers=2)))

    class Output(AsyncModelRunnerOutput):
        get_output = get_kv_connector_output = lambda self: "tokens"

    class Runner:
        execute_model, sample_tokens = lambda self: None, lambda self: Output()

    wrapper, model = WorkerWrapperBase(), load(config)
    wrapper.worker = SimpleNamespace(vllm_config=config, model_runner=(runner := Runner()), load_model=lambda: None)
    wrapper.worker.get_model, wrapper.worker.get_draft_model = lambda: model, lambda: None
    wrapper.load_model()
    assert log.messages == [
        f"Serving the routed experts with megamoe {megamoe.__version__} in 2 of 2 MoE layers (block_fp8), "
        "and the shared expert in 2.",
        "megamoe routes the tokens in 2 of 2 MoE layers. MEGAMOE_VLLM_ROUTER=0 leaves all to vLLM.",
    ]
    layer = Layer(DEVICE)
    with layer.ranks(2, 4, timeout_s=0.2) as ranks:
        monkeypatch.setitem(buffers._shared, ("lonely",), ranks.buffers[0])
        assert runner.execute_model() is None and runner.sample_tokens().get_output() == "tokens"
        pending = runner.sample_tokens()
        layer.call(layer.inputs(4), ranks.buffers[0]).cpu()  # Its peer never calls.
        for step in (pending.get_output, runner.execute_model, runner.sample_tokens):
            with pytest.raises(megamoe.CallFailedError, match=r"ran out of time.*MEGAMOE_VLLM_TIMEOUT_S"):
                step()
