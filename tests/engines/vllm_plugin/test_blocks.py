"""DeepSeek V4, Kimi K3, GLM-5.3-Flash and Qwen4-Exp, which have code of their own for the Mega MoE layer."""

import pytest
import torch
from blocks import FAMILIES, GENERIC, MEGA
from in_process import DEVICE, assert_close, launches_of, run, run_experts, tokens
from layers import assert_same_bits
from megamoe.integrations.vllm import mega_routing
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading

pytestmark = pytest.mark.usefixtures("one_rank")

# Without the flag, Qwen4-Exp uses Qwen3's block.
WAYS = [
    (name, backend) for name in FAMILIES for backend in (MEGA, GENERIC) if (name, backend) != ("qwen4-exp", GENERIC)
]


def assert_serves(built, layer):
    for inputs in (layer.inputs(32), layer.inputs(0)):
        assert_same_bits(run_experts(built.block, inputs), layer.expected(inputs))


@pytest.mark.parametrize(("name", "backend"), WAYS)
@pytest.mark.parametrize("mode", ["auto", "direct", "planned"])
def test_loading_and_reloading_give_megamoes_bits(checkpoint, monkeypatch, name, backend, mode):
    """The expected bits include the shared expert, where the model has one that can be fused."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "auto" if mode == "auto" else "direct")
    family = FAMILIES[name]
    first, second = family.layer(0), family.layer(1)
    built = family.load(family.build(checkpoint, backend), first)
    assert_serves(built, first)
    addresses, tensors = [p.data_ptr() for p in built.model.parameters()], family.tensors(second)
    with set_current_vllm_config(built.config):
        reload.start_reload(built.model)
        if mode == "planned":  # As a trainer's update over NCCL.
            sent = [ParamMeta(key, tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors]
            reload.load_planned(built.model, reload.plan_loads(built.model, sent), tensors)
        else:
            built.model.load_weights(tensors)
        reload.finish_reload(built.model, built.config.model_config, DEVICE)
    assert_serves(built, second)
    assert [p.data_ptr() for p in built.model.parameters()] == addresses


@pytest.mark.parametrize("name", FAMILIES)
def test_load_weights_alone_replaces_the_mega_layers_weights(checkpoint, name):
    family = FAMILIES[name]
    built, other = family.load(family.build(checkpoint, MEGA), family.layer(0)), family.layer(1)
    built.model.load_weights(family.tensors(other))
    assert_serves(built, other)


@pytest.mark.parametrize(("name", "backend"), WAYS)
def test_dummy_weights_give_finite_outputs(checkpoint, name, backend):
    family = FAMILIES[name]
    built = family.build(checkpoint, backend, load_format="dummy")
    with set_current_vllm_config(built.config):
        DummyModelLoader(built.config.load_config).load_weights(built.model, built.config.model_config)
        process_weights_after_loading(built.model, built.config.model_config, DEVICE)
    y = run_experts(built.block, family.layer().inputs(8))
    assert y.isfinite().all() and y.any()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_mega_layer_builds_on_the_meta_device(checkpoint, name):
    family = FAMILIES[name]
    layer, empty = family.layer(), family.build(checkpoint, MEGA, torch.device("meta"))
    assert all(parameter.is_meta for parameter in empty.block.experts.parameters())
    empty.block.experts.load_state_dict(
        family.load(family.build(checkpoint, MEGA), layer).block.experts.state_dict(), assign=True
    )
    assert_serves(empty, layer)


def test_v4_keeps_its_shared_expert_when_asked_to(checkpoint, monkeypatch):
    """The parameters then have the names and layouts of 0.4.1, whose sharded states so still open."""
    monkeypatch.setenv("VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION", "1")
    family = FAMILIES["deepseek-v4"]
    layer = family.layer()
    block = family.load(family.build(checkpoint, MEGA), layer).block
    state = block.experts.state_dict()
    assert list(state) == ["w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale"]
    for stored, packed in zip(state.values(), (*layer.l1, *layer.l2), strict=True):
        assert_same_bits(stored, packed)
    assert block.shared_experts is not None


@pytest.mark.parametrize("name", ["kimi-k3", "glm5-next"])
def test_routers_that_would_not_mask_padding_are_given_the_mask(checkpoint, monkeypatch, name):
    family, masks = FAMILIES[name], []
    layer, is_padding = family.layer(), torch.arange(8, device=DEVICE) >= 5
    built, inputs = family.load(family.build(checkpoint, MEGA), layer), layer.inputs(8)

    def top_k(*arguments, is_padding, **options):
        masks.append(is_padding)
        return inputs.topk_weights, inputs.topk_idx

    monkeypatch.setattr(grouped_topk_router, "fused_grouped_topk", top_k)
    monkeypatch.delattr(mega_routing, "mask_padding")
    run(built.config, built.block, inputs.x, is_padding=is_padding)
    assert torch.equal(*masks, is_padding)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_whole_blocks_mask_padding_in_their_router(checkpoint, name):
    family, x, seen = FAMILIES[name], tokens(32), []
    built = family.load(family.build(checkpoint, MEGA), family.layer())
    is_padding, whole = torch.arange(32, device=DEVICE) >= 20, run(built.config, built.block, x)
    if (name, GENERIC) in WAYS:
        generic = family.load(family.build(checkpoint, GENERIC), family.layer())
        generic.block.load_state_dict(
            {key: value for key, value in built.block.state_dict().items() if not key.startswith("experts.")},
            strict=False,
        )
        assert_close(run(generic.config, generic.block, x), whole)

    built.block.experts.capture_fn = seen.append
    assert_same_bits(run(built.config, built.block, x, is_padding=is_padding)[:20], whole[:20])
    assert (seen[0][20:] == -1).all() and (seen[0][:20] >= 0).all()
    padded = launches_of(lambda: run(built.config, built.block, x, is_padding=is_padding))
    assert len(padded) == len(launches_of(lambda: run(built.config, built.block, x)))
    assert sum("megamoe" in launch for launch in padded) == 1
