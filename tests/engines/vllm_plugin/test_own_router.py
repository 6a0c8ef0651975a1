"""`megamoe.route` in the place of vLLM's routers."""

import pytest
import torch
from blocks import FAMILIES, GENERIC, MEGA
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
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.model_loader.reload.inplace import reload_weights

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
    if DEVICE.type == "cpu":  # vLLM hides the layer in this operator on a GPU alone.
        block.experts._forward_entry = torch.ops.vllm.moe_forward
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
