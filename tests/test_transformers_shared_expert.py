"""`convert(model, shared_expert=True)`."""

import copy
import warnings

import pytest
import torch
from converted_blocks import TOKENS, run, with_random_routers
from layers import assert_same_bits
from megamoe.integrations.transformers import convert
from megamoe.testing import relative_error
from writers import build


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "options"),
    [("deepseek_v3", {}), ("glm4_moe", {}), ("nemotron_h", {}), ("deepseek_v4", {"mlp_layer_types": ["moe"] * 2})],
)
def test_a_block_computes_the_same_with_the_same_bits_in_any_batch(device, family, options):
    model, x = with_random_routers(family, device, **options), TOKENS.to(device)
    exact, random_state = copy.deepcopy(model).float(), torch.get_rng_state()
    exact.set_experts_implementation("eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shared_expert=True")
        conversion = convert(model, encoding="bf16", router=True, shared_expert=True)
    assert conversion.shared == list(conversion.layers) and torch.equal(torch.get_rng_state(), random_state)
    assert not [name for name in model.state_dict() if "shared_experts" in name]
    name = conversion.shared[-1].rpartition(".")[0]
    block = model.get_submodule(name)
    y = run(block, x)
    assert max(map(relative_error, y, run(exact.get_submodule(name), x.float()))) < 1.5e-2
    assert_same_bits(torch.cat([run(block, part) for part in x.split([1, 6, 33], 1)]), y)


@torch.no_grad()
def test_it_stays_in_bf16_beside_quantized_experts(device):
    fused = with_random_routers("glm4_moe", device)
    apart, x = copy.deepcopy(fused), TOKENS.to(device)
    [layer] = convert(fused, encoding="block_fp8", shared_expert=True).layers.values()
    assert torch.equal(layer.shared_l2_weights[0], apart.model.layers[1].mlp.shared_experts.down_proj.weight)
    convert(apart, encoding="block_fp8")
    assert relative_error(*(run(each.model.layers[1].mlp, x) for each in (fused, apart))) < 1e-2


def scale_the_sum(block):
    block.register_forward_hook(lambda _, inputs, y: y / 2)


def give_it_other_tokens(block):
    class Changed(type(block)):
        def forward(self, x):
            _, weights, ids = self.gate(x)
            return self.experts(x[0], ids, weights) + self.shared_experts(2 * x)

    block.__class__ = Changed


def add_dropout(block):
    block.shared_experts.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.01)).eval()


def narrow(block):
    block.shared_experts = type(block.shared_experts)(block.shared_experts.config, intermediate_size=96).bfloat16()


def wrap_forward(block):
    block.shared_experts.up_proj.forward = block.shared_experts.up_proj.forward


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (scale_the_sum, "does more than add"),
        (give_it_other_tokens, "does more than add"),
        (add_dropout, "a further step"),
        (lambda block: setattr(block.shared_experts, "act_fn", torch.nn.GELU()), "another activation"),
        (
            lambda block: setattr(block.shared_experts, "up_proj", torch.nn.Linear(256, 128)),
            "other than a plain floating gate_proj.weight",
        ),
        (wrap_forward, "replaced a forward method"),
        (lambda block: block.shared_experts.up_proj.requires_grad_(False), "is frozen"),
        (lambda block: block.shared_experts.to("meta"), "meta device"),
        (narrow, "I of its shared expert is 96"),
    ],
)
def test_one_that_differs_in_a_detail_stays(change, reason):
    model = build("glm4_moe", first_k_dense_replace=0)
    block = model.model.layers[1].mlp
    change(block)
    own = block.shared_experts
    with pytest.warns(UserWarning, match=rf"fuses none in 1 of 2 layers, first .*layers\.1\..*{reason}") as caught:
        conversion = convert(model, encoding="bf16", shared_expert=True)
    assert caught[0].filename == __file__ and conversion.shared == ["model.layers.0.mlp.experts"]
    assert block.shared_experts is own and block.experts.megamoe.shared_l1_weights is None


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mixtral", "has no shared expert"),
        ("qwen2_moe", "does more than add"),
        ("llama4_text", "once for each expert"),
        ("nemotron_h latent", "another input or output"),
    ],
)
def test_other_forms_stay(family, reason):
    with pytest.warns(UserWarning, match=f"shared_expert=True fuses none .*{reason}"):
        assert convert(build(family), encoding="bf16", shared_expert=True).shared == []


def test_a_frozen_one_stays_frozen():
    model = build("glm4_moe")
    model.model.layers[1].mlp.shared_experts.down_proj.requires_grad_(False)
    [layer] = convert(model, trainable=True, shared_expert=True).layers.values()
    assert [name for name, each in layer.named_parameters() if not each.requires_grad] == ["shared_l2_blocks"]
