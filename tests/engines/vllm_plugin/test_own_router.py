"""`megamoe.route` in the place of vLLM's routers."""

from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import megamoe
import pytest
import torch
from blocks import FAMILIES, GENERIC, MEGA
from converted_blocks import with_random_routers
from in_process import (
    DEVICE,
    SIZES,
    assert_matches_transformers,
    block_of,
    configure,
    launches_of,
    load,
    run,
    run_experts,
    tokens,
)
from layers import assert_same_bits
from megamoe import reference, route, testing
from megamoe.integrations.vllm import router, worker
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.models.qwen4_exp.nvidia import mega_moe as qwen4_exp
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

pytestmark = pytest.mark.usefixtures("one_rank")

BIAS = torch.linspace(-0.1, 0.1, 16, device=DEVICE).roll(5)
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
GROUPS = {"num_expert_group": 4, "topk_group": 2}


@pytest.mark.parametrize("family", ["qwen3", "minimax-m2", "glm4", "deepseek-v3", "gpt-oss"])
def test_a_block_matches_transformers_with_the_same_bits_in_any_batch(checkpoint, family):
    config, x = configure(checkpoint(family)), tokens(40)
    model = load(config)
    block, names, logits = block_of(model), list(model.state_dict()), []
    assert router.take_over([model]) == 1 and list(model.state_dict()) == names
    for name, module in block.named_children():
        if name in ("gate", "router"):
            module.register_forward_hook(lambda *call: logits.append(call[2]))
    y = run(config, block, x)
    assert [(each[0] if isinstance(each, tuple) else each).numel() for each in logits] == [0], "vLLM's gate ran"
    assert_matches_transformers(checkpoint(family), x, y)
    assert_same_bits(torch.cat([run(config, block, part) for part in x.split([1, 6, 33])]), y)


@pytest.mark.parametrize("family", ["qwen3", "minimax-m2", "glm4", "deepseek-v3", "gpt-oss"])
def test_a_block_compiles_whole(checkpoint, family):
    config = configure(checkpoint(family))
    block = block_of(model := load(config))
    assert router.take_over([model]) == 1
    assert_compiles_whole(config, block)


def assert_compiles_whole(config, block):
    if DEVICE.type == "cpu":  # vLLM hides the layer in this operator on a GPU alone.
        has_shared = block.experts._shared_experts is not None
        block.experts._forward_entry = torch.ops.vllm.moe_forward_shared if has_shared else torch.ops.vllm.moe_forward
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (tokens(40), tokens(7)):
        assert_same_bits(run(config, compiled, x), run(config, block, x))


@pytest.mark.parametrize("family", ["qwen3", "glm4"])
def test_it_follows_a_reload_masks_padding_and_is_captured(checkpoint, family):
    config, other_config, x, seen = configure(checkpoint(family)), configure(checkpoint(family, seed=1)), tokens(8), []
    model, other = load(config), load(other_config)
    assert router.take_over([model, other]) == 2
    with set_current_vllm_config(config):
        reload_weights(config, model, None, str(checkpoint(family, seed=1)), True)
    block_of(model).experts.router.set_capture_fn(seen.append)
    y = run(config, block_of(model), x, is_padding=torch.arange(8, device=DEVICE) >= 5)
    assert_same_bits(y[:5], run(other_config, block_of(other), x)[:5])
    assert (seen[0][:5] >= 0).all() and (seen[0][5:] == -1).all()


@pytest.mark.parametrize("backend", [MEGA, GENERIC])
def test_deepseek_v4_on_either_layer(checkpoint, backend):
    family, x = FAMILIES["deepseek-v4"], tokens(20)
    built = family.load(family.build(checkpoint, backend), family.layer())
    assert router.take_over([built.model]) == 1
    gate, scale = built.block.gate, built.config.model_config.hf_config.routed_scaling_factor
    routing = route(x, gate.weight.data, SIZES.topk, "sqrtsoftplus", gate.e_score_correction_bias, scale=scale)
    assert scale != 1
    assert_same_bits(run(built.config, built.block, x), run_experts(built.block, testing.Inputs(x, *routing)))


def top_k_in_pytorch(x, logits, topk, renormalize, e_score_correction_bias=None, **options):
    """For vLLM's kernels, which its CPU build lacks. These models have one group."""
    scores = logits.float().sigmoid() if options.get("scoring_func") == "sigmoid" else logits.float().softmax(1)
    ids = (scores if e_score_correction_bias is None else scores + e_score_correction_bias).topk(topk).indices
    weights = scores.gather(1, ids)
    return weights / (weights.sum(1, keepdim=True) if renormalize else 1) * options.get("routed_scaling_factor", 1), ids


@pytest.mark.parametrize(
    ("name", "backend", "changes"),
    [
        ("kimi-k3", MEGA, {}),
        (
            "kimi-k3",
            MEGA,
            {"moe_renormalize": False, "routed_scaling_factor": 3.0, "moe_router_activation_func": "softmax"},
        ),
        ("kimi-k3", GENERIC, {}),
        ("glm5-next", MEGA, {}),
        ("glm5-next", MEGA, {"mega_renormalize": False, "routed_scaling_factor": 3.0}),
        ("glm5-next", GENERIC, {}),
        ("qwen4-exp", MEGA, {}),
        ("qwen4-exp", MEGA, {"renormalize": False}),
    ],
)
def test_blocks_with_routing_code_of_their_own_route_as_before(checkpoint, monkeypatch, name, backend, changes):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(grouped_topk_router, "fused_grouped_topk", top_k_in_pytorch)
        monkeypatch.setattr(qwen4_exp, "fused_topk", lambda *arguments: (*top_k_in_pytorch(*arguments), None))
    family, x = FAMILIES[name], tokens(40)
    theirs, ours = (family.load(family.build(checkpoint, backend), family.layer()) for _ in range(2))
    for built in (theirs, ours):
        vars(built.block).update(changes)
    assert router.take_over([ours.model]) == 1
    expected = routing_in(theirs.config, theirs.block, x, monkeypatch)
    assert_routed_alike(routing_in(ours.config, ours.block, x, monkeypatch), expected)
    padded = routing_in(ours.config, ours.block, x, monkeypatch, is_padding=torch.arange(40, device=DEVICE) >= 30)
    assert padded[:30].any(1).all() and not padded[30:].any()


def routing_in(config, block, x, monkeypatch, **context):
    """Each token's weight for each expert, as the block passes them to `moe`."""
    with monkeypatch.context() as patch:
        patch.setattr(megamoe, "moe", moe := mock.Mock(wraps=megamoe.moe))
        run(config, block, x, **context)
    _, ids, weights = moe.call_args.args[:3]
    return weights.new_zeros(len(x), SIZES.experts + 1).scatter(1, ids.long() + 1, weights)[:, 1:]


def assert_routed_alike(ours, theirs):
    """A gate that rounds its logits to BF16 may decide a near tie otherwise."""
    assert torch.isclose(ours, theirs, rtol=0.03).all(1).sum() >= len(ours) - 1


@pytest.mark.parametrize("latent", [None, 128])
def test_nemotron_routes_its_tokens_and_not_their_projection(tmp_path, monkeypatch, latent):
    platform = mock.Mock(wraps=current_platform, is_xpu=lambda: True)  # vLLM refuses ungated experts on the CPU.
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", platform)
    with_random_routers("nemotron_h", torch.device("cpu"), moe_latent_size=latent).save_pretrained(tmp_path)
    config, x = configure(tmp_path), tokens(40)
    model = load(config)
    block = [module for module in model.modules() if hasattr(module, "experts")][-1]
    expected = routing_in(config, block, x, monkeypatch)
    assert router.take_over([model]) >= 1
    assert_routed_alike(routing_in(config, block, x, monkeypatch), expected)
    assert_compiles_whole(config, block)


def test_minimax_m3_routes_as_before(checkpoint, monkeypatch):
    minimax_m3 = import_module("vllm.models.minimax_m3.nvidia.model")
    monkeypatch.setattr(minimax_m3, "MiniMaxM3MLP", lambda **options: None)  # The shared expert needs CUTLASS.
    config, x = configure(checkpoint("qwen3-bf16")), tokens(40)
    sizes = {"hidden_size": SIZES.hidden, "intermediate_size": SIZES.intermediate, "num_local_experts": SIZES.experts}
    gating = {"hidden_act": "swigluoai", "swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
    options = SimpleNamespace(**sizes, **gating, num_experts_per_tok=2, routed_scaling_factor=2.0)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), DEVICE:
        block = minimax_m3.MiniMaxM3MoE(options, 0, prefix="layers.0.block_sparse_moe")
        for parameter in block.parameters():
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        process_weights_after_loading(block, config.model_config, DEVICE)
    expected = routing_in(config, block, x, monkeypatch)
    assert router.take_over([block]) == 1
    assert_routed_alike(routing_in(config, block, x, monkeypatch), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [MEGA, GENERIC])
def test_padding_and_the_load_balancer_add_only_vllms_own_launch(checkpoint, backend):
    family, x, is_padding = FAMILIES["deepseek-v4"], tokens(20), torch.arange(20, device=DEVICE) >= 15
    plain, balanced = (family.load(family.build(checkpoint, backend), family.layer()) for _ in range(2))
    experts, loads = balanced.block.experts, torch.zeros(SIZES.experts, dtype=torch.int32, device=DEVICE)
    (experts if backend == MEGA else experts.router).eplb_state = EplbLayerState(
        expert_load_view=loads,
        logical_to_physical_map=torch.arange(SIZES.experts, device=DEVICE)[:, None],
        logical_replica_count=torch.ones(SIZES.experts, dtype=torch.int64, device=DEVICE),
        should_record_tensor=torch.tensor(True, device=DEVICE),
        num_unpadded_tokens_tensors=[torch.tensor(20, device=DEVICE)],
    )
    assert router.take_over([plain.model, balanced.model]) == 2

    def padded():
        return run(balanced.config, balanced.block, x, is_padding=is_padding)

    assert_same_bits(padded()[:15], run(plain.config, plain.block, x)[:15])
    assert loads.sum() == 15 * SIZES.topk
    usual, launches = launches_of(lambda: run(plain.config, plain.block, x)), launches_of(padded)
    assert all("megamoe" in name for name in usual) and sum("mega_moe_kernel" in name for name in usual) == 1
    assert launches == [*usual[:-1], "_eplb_map_and_record_i32_kernel", usual[-1]]


def test_other_routers_stay_and_the_log_says_so(checkpoint, monkeypatch):
    family = FAMILIES["deepseek-v4"]
    hashed, kimi = family.build(checkpoint, MEGA), FAMILIES["kimi-k3"].build(checkpoint, MEGA)
    kimi.block.gate.half()
    hashed.block.gate.tid2eid = torch.zeros(1)
    plain, lines = load(configure(checkpoint("qwen3"))), []
    monkeypatch.setattr(worker.logger, "info", lines.append)
    monkeypatch.setenv("MEGAMOE_VLLM_ROUTER", "0")
    worker.replace_routers([plain])
    assert not lines and not envs.environment_variables["MEGAMOE_VLLM_ROUTER"]()
    monkeypatch.delenv("MEGAMOE_VLLM_ROUTER")
    worker.replace_routers([hashed.model, kimi.model])
    worker.replace_routers([hashed.model, plain])
    assert lines == [
        f"megamoe routes the tokens in {count} of 2 MoE layers. MEGAMOE_VLLM_ROUTER=0 leaves all to vLLM."
        for count in (0, 1)
    ]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (CPURouter, {"renormalize": False}),
        (CPURouter, BIASED),
        (CPURouter, BIASED | GROUPS | {"use_grouped_topk": True}),
        (GroupedTopKRouter, BIASED | GROUPS),
        (GroupedTopKRouter, GROUPS | {"topk_group": 4, "routed_scaling_factor": 2.0}),
        pytest.param(FusedTopKRouter, {"renormalize": False}, marks=pytest.mark.gpu),
        pytest.param(FusedTopKRouter, {"scoring_func": "sigmoid"}, marks=pytest.mark.gpu),
        pytest.param(FusedTopKBiasRouter, BIASED, marks=pytest.mark.gpu),
        pytest.param(FusedTopKBiasRouter, BIASED | {"scoring_func": "sqrtsoftplus"}, marks=pytest.mark.gpu),
    ],
)
def test_each_rule_is_that_of_vllms_router(checkpoint, kind, options):
    x, gate = tokens(30), tokens(16, seed=1).float() / 16
    with set_current_vllm_config(configure(checkpoint("qwen3"))), torch.compiler.set_stance("force_eager"):
        theirs = kind(4, 16, **options)
        weights, ids = theirs.select_experts(x, x.float() @ gate.T)
    ours = reference.route(
        x, gate, **router.rule_of(theirs)._asdict(), selection_bias=options.get("e_score_correction_bias")
    )
    dense = [x.new_zeros(30, 16).float().scatter(1, i.long(), w.float()) for i, w in ((ids, weights), ours)]
    torch.testing.assert_close(*dense)


def test_other_rules_are_not_taken_for_ours():
    class Changed(FusedTopKRouter):
        pass

    Changed.__name__ = FusedTopKRouter.__name__
    for theirs in (
        Changed(4, 16),
        GroupedTopKRouter(4, 16, **GROUPS),
        FusedTopKBiasRouter(4, 16, hash_indices_table=torch.zeros(1)),
        FusedTopKBiasRouter(4, 16, **BIASED, bias_vl=BIAS),
        CustomRoutingRouter(4, 16, custom_routing_function=print),
        CPURouter(4, 16, custom_routing_function=print),
        CPURouter(4, 16, routed_scaling_factor=2.0),
    ):
        assert router.rule_of(theirs) is None
