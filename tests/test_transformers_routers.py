"""`convert(model, router=True)`."""

import copy
import warnings

import pytest
import torch
from converted_blocks import TOKENS, run, with_random_routers
from layers import assert_same_bits
from megamoe.integrations.transformers import convert
from megamoe.testing import relative_error
from writers import build

GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((name, {}) for name in ("mixtral", "granitemoe", "minimax_m2", "gpt_oss", "qwen2_moe", "nemotron_h")),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("deepseek_v3", GROUPS),
        ("glm4_moe", GROUPS | {"norm_topk_prob": False, "routed_scaling_factor": 3.0}),
        ("deepseek_v4", {"mlp_layer_types": ["moe"] * 2}),
    ],
)
def test_a_block_computes_the_same(device, family, options):
    model, x = with_random_routers(family, device, **options), TOKENS.to(device)
    exact = copy.deepcopy(model).float()
    exact.set_experts_implementation("eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "router=True")
        conversion = convert(model, encoding="bf16", router=True)
    assert conversion.routed == list(conversion.layers)
    name = conversion.routed[-1].rpartition(".")[0]
    block = model.get_submodule(name)
    y = run(block, x)
    # A router in BF16 would send some of the tokens elsewhere.
    assert max(map(relative_error, y, run(exact.get_submodule(name), x.float()))) < 1.5e-2
    if not any("shared" in child for child, _ in block.named_children()):  # transformers runs a shared expert.
        assert_same_bits(torch.cat([run(block, part) for part in x.split([1, 6, 33], 1)]), y)


@torch.no_grad()
def test_logits_are_still_recorded_and_a_copy_has_its_own_router(device):
    model, ids = with_random_routers("mixtral", device), torch.arange(9, device=device)[None]
    before, names = model(ids, output_router_logits=True).router_logits, set(model.state_dict())
    convert(model, encoding="bf16", router=True)
    twin = copy.deepcopy(model)
    twin.model.layers[0].mlp.gate.weight.zero_()
    after = model(ids, output_router_logits=True).router_logits
    assert len(after) == 2 and after[0].dtype == torch.float32 and relative_error(after[0], before[0]) < 4e-3
    assert not twin(ids, output_router_logits=True).router_logits[0].any() and names <= set(model.state_dict())


def capped(logits, weights, ids):
    return logits.clamp(-50, 50), weights, ids


def smoothed(logits, weights, ids):
    scores = logits.sigmoid().gather(1, ids)
    return logits, scores / (scores.sum(1, keepdim=True) + 1e-6), ids


@pytest.mark.parametrize("change", [capped, smoothed, lambda logits, weights, ids: (logits, ids, weights)])
def test_a_router_that_differs_in_a_detail_stays(change):
    model = build("mixtral")
    router = model.model.layers[1].mlp.gate

    class Changed(type(router)):
        def forward(self, hidden_states):
            return change(*super().forward(hidden_states))

    router.__class__ = Changed
    with pytest.warns(UserWarning, match=r"leaves 1 of 2 routers to transformers, first that of .*layers\.1\."):
        assert convert(model, encoding="bf16", router=True).routed == ["model.layers.0.mlp.experts"]
    assert "forward" not in vars(router)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", {}),
        ("deepseek_v4", {"mlp_layer_types": ["hash_moe"] * 2}),
        ("phimoe", {"num_local_experts": 4}),
        (
            "deepseek_v2",
            GROUPS | {"moe_intermediate_size": 128, "topk_method": "group_limited_greedy", "topk_group": 1},
        ),
    ],
)
def test_other_forms_stay(family, options):
    with pytest.warns(UserWarning, match="leaves 2 of 2 routers"):
        assert convert(build(family, **options), encoding="bf16", router=True).routed == []


@pytest.mark.parametrize(("family", "name"), [("deepseek_v3", "gate"), ("gpt_oss", "router")])
def test_router_dtype_gives_fp32_masters_the_bits_of_their_bf16_copies(device, family, name):
    rounded = with_random_routers(family, device)
    masters, x = copy.deepcopy(rounded), TOKENS.to(device)
    block, twin = masters.model.layers[1].mlp, rounded.model.layers[1].mlp
    router = block.get_submodule(name)
    for each, copied in zip(router.parameters(), twin.get_submodule(name).parameters(), strict=True):
        copied.data = copied.data.bfloat16()
        each.data = copied.data.float() * 1.001
    convert(rounded, encoding="bf16", router=True)
    convert(masters, encoding="bf16", router=True, router_dtype=torch.bfloat16)
    y = run(block, x)
    assert_same_bits(y.detach(), run(twin, x).detach())
    y.sum().backward()
    assert all(each.dtype == torch.float32 and each.grad.any() for each in router.parameters())


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"router_dtype": "bfloat16", "router": True}, "use torch.bfloat16"),
        ({"router_dtype": torch.bfloat16}, "pass router=True"),
    ],
)
def test_a_router_dtype_that_would_do_nothing_is_refused(options, remedy):
    with pytest.raises(ValueError, match=f"router_dtype is .*bfloat16.*{remedy}"):
        convert(build("mixtral"), encoding="bf16", **options)
