"""Training a converted transformers model, and opening what it saves."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from gradients import LIMIT
from megamoe import testing, training
from megamoe.integrations.transformers import convert
from models import build
from processes import exit_codes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from writers import build as build_family


def text(seed=0):
    return torch.randint(3, 64, (1, 24), generator=torch.Generator().manual_seed(seed))


def loss_of(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def reopened(model, folder):
    model.save_pretrained(folder)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded


@torch.no_grad()
def assert_same_steps(trained, plain, before):
    for name, weights in plain.named_parameters():
        if "experts" in name:
            got, start = trained.get_parameter(name), before.get_parameter(name)
            assert not torch.equal(weights, start) and testing.relative_error(got - start, weights - start) <= LIMIT, (
                name
            )


@pytest.mark.parametrize(
    ("family", "shared_expert"),
    [
        *((family, False) for family in ("granitemoe", "qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3")),
        ("deepseek_v3", True),
    ],
)
def test_a_step_follows_transformers_own_and_the_result_opens(tmp_path, family, shared_expert):
    # One MoE layer, since a second one's router would see other last bits, and choose otherwise for a few tokens.
    before = build_family(family, num_hidden_layers=1 + (family in ("qwen3_moe", "deepseek_v3"))).float()
    model, plain = copy.deepcopy(before).train(), copy.deepcopy(before).train()
    convert(model, trainable=True, num_max_tokens_per_rank=16, shared_expert=shared_expert)
    model.gradient_checkpointing_enable()
    for each in (model, plain):
        loss_of(each, text()).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    loaded = reopened(model, tmp_path)
    assert_same_steps(loaded, plain, before)
    convert(loaded, encoding="bf16", shared_expert=shared_expert)
    assert torch.equal(loaded(text()).logits, model.eval()(text()).logits)


def test_frozen_experts_stay_frozen_and_what_is_refused():
    model = build().requires_grad_(False)
    for options in ({"encoding": "mxfp4"}, {"checkpoint": "."}):
        with pytest.raises(ValueError, match="leave both out"):
            convert(model, trainable=True, **options)
    convert(model, trainable=True)
    assert not any(each.requires_grad for each in model.parameters())


def train_on_ranks(rank, kind, shared_expert, folder):
    before = (
        build_family("deepseek_v3").float()
        if shared_expert
        else build("qwen3_moe", dtype=torch.float32, num_hidden_layers=1)
    )
    model, plain = copy.deepcopy(before).train(), copy.deepcopy(before).train()
    conversion = convert(
        model, dist.group.WORLD, trainable=True, num_max_tokens_per_rank=16, shared_expert=shared_expert
    )
    if kind == "fsdp":
        ignored, mesh = training.prepare_data_parallel(model), init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model):
            fully_shard(
                module,
                mesh=mesh,
                ignored_params=ignored,
                shard_placement_fn=lambda p: Shard(1) if p.dim() == 3 and len(p) == 1 else None,
            )
        fused = [layer.shared_l2_blocks for layer in conversion.layers.values() if shared_expert]
        assert all(2 * each.to_local().numel() == each.numel() for each in fused)
    run = DistributedDataParallel(model) if kind == "ddp" else model
    loss_of(run, text(rank)).backward()
    loss_of(plain, torch.cat([text(0), text(1)])).backward()
    for each in (model, plain):
        torch.optim.SGD(each.parameters(), 0.1, foreach=False).step()
    assert_same_steps(reopened(model, folder / "saved"), plain, before)
    conversion.destroy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("shared_expert", [False, True])
def test_two_ranks_save_one_model(tmp_path, kind, shared_expert):
    assert exit_codes(train_on_ranks, 2, tmp_path, kind, shared_expert, tmp_path) == [0, 0]
