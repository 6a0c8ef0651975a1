"""`megamoe.route` in the place of SGLang's gates and top-k kernels."""

from dataclasses import replace
from unittest import mock

import megamoe
import pytest
import torch
from layers import assert_same_bits
from sglang_on_cpu import SIZES, SharedExpertsConfig, block_of, load, tokens

pytestmark = pytest.mark.usefixtures("one_rank")


@torch.inference_mode()
def routing_of(block, x, **options):
    logits = block.gate(x)
    chosen = block.topk(x, logits[0] if isinstance(logits, tuple) else logits, **options)
    return chosen.topk_ids.long(), chosen.topk_weights.float()


def by_expert(ids, weights):
    return torch.zeros(len(ids), SIZES.experts + 1).scatter(1, ids, weights)


@pytest.mark.parametrize("folds_scale", [False, True])
@pytest.mark.parametrize(("family", "shared_slots"), [("qwen3", 0), ("deepseek-v3", 0), ("deepseek-v3", 1)])
def test_it_chooses_as_sglang_does(checkpoint, monkeypatch, family, shared_slots, folds_scale):
    layout, x, blocks = SharedExpertsConfig(num_fused_shared_experts=shared_slots), tokens(40), []
    for setting in "01":
        monkeypatch.setenv("MEGAMOE_SGLANG_ROUTER", setting)
        with mock.patch("sglang.srt.model_loader.loader.resolve_model_shared_experts", return_value=layout):
            blocks.append(block_of(load(checkpoint(family))))
        config = blocks[-1].topk.topk_config
        config.apply_routed_scaling_factor_on_output = folds_scale
        assert (config.custom_routing_function is not None) == (setting == "1")
    theirs, ours = blocks
    with torch.inference_mode():
        chosen = theirs.topk(x, x.float() @ theirs.gate.weight.float().T)
    expected = by_expert(chosen.topk_ids.long(), chosen.topk_weights.float())
    torch.testing.assert_close(by_expert(*routing_of(ours, x)), expected)
    assert_same_bits(torch.cat([routing_of(ours, part)[1] for part in x.split([1, 6, 33])]), routing_of(ours, x)[1])


def test_deepseek_v4(checkpoint):
    block, x = block_of(load(checkpoint("deepseek-v4"))), tokens(20)
    expected = megamoe.route(x, block.gate.weight, SIZES.topk, "sqrtsoftplus", block.gate.e_score_correction_bias)
    assert not block.routed_scaling_factor_fused_in_topk
    assert all(map(torch.equal, routing_of(block, x), expected))


def test_other_routers_stay(checkpoint, monkeypatch):
    from megamoe.integrations.sglang import router

    monkeypatch.setenv("MEGAMOE_SGLANG_ROUTER", "0")
    block = block_of(load(checkpoint("deepseek-v3")))
    config = block.topk.topk_config
    for change in ({"correction_bias": None}, {"scoring_func": "softmax"}, {"custom_routing_function": print}):
        block.topk.topk_config = replace(config, **change)
        assert not router.take_over(block)
    block.topk.topk_config = config
    with mock.patch.object(block.gate, "e_score_correction_bias_vl", torch.zeros(SIZES.experts)):
        assert not router.take_over(block)
    assert router.take_over(block)
