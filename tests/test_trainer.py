"""transformers' Trainer on a converted model."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from gradients import LIMIT
from megamoe.integrations.trainer import Trainer
from megamoe.integrations.transformers import convert
from processes import exit_codes
from writers import build

TEXTS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(3, 64, (16, 24), generator=torch.Generator().manual_seed(0))
]


def make(folder, family="qwen3_moe", group=None, kind=Trainer, prepare=torch.nn.Module.float, shared=False, **options):
    model = prepare(build(family, num_hidden_layers=1 + (family in ("qwen3_moe", "deepseek_v3"))))
    defaults = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "max_grad_norm": 0.1}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=1, report_to=[], disable_tqdm=True, **defaults | options
    )
    if kind is not None:
        convert(model, group, trainable=True, num_max_tokens_per_rank=16, shared_expert=shared)
    return (kind or transformers.Trainer)(model, arguments, train_dataset=TEXTS, eval_dataset=TEXTS[:3])


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def first_norm(trainer):
    return trainer.state.log_history[0]["grad_norm"]


def with_fp32_norms(model):
    model.model.layers[0].self_attn.q_norm.float()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("granitemoe", "qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3")),
        ("deepseek_v3", {"shared": True}),
        ("gpt_oss", {"prepare": torch.nn.Module.bfloat16}),
        ("qwen3_moe", {"bf16": True, "gradient_accumulation_steps": 2}),
        ("qwen3_moe", {"bf16": True, "prepare": with_fp32_norms}),
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, family, options):
    whole = trained(make(tmp_path / "whole", family, **options))
    resumed = trained(make(tmp_path / "resumed", family, **options), tmp_path / "whole/checkpoint-2")
    assert_same_weights(resumed.model, whole.model)


def test_the_best_model_comes_back_with_its_experts(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trained(make(tmp_path, load_best_model_at_end=True, **options))
    assert trainer.state.best_global_step == 2
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    convert(best, trainable=True)
    assert_same_weights(trainer.model, best)


def test_transformers_own_trainer_names_ours(tmp_path):
    with pytest.raises(TypeError, match=r"use megamoe\.integrations\.trainer\.Trainer"):
        trained(make(tmp_path, kind=transformers.Trainer))
    assert not list(tmp_path.iterdir())


def test_what_is_refused(tmp_path, monkeypatch):
    plain = trained(make(tmp_path, kind=None))
    with pytest.raises(TypeError, match="has not converted"):
        Trainer(plain.model, plain.args)
    with pytest.raises(FileNotFoundError, match="has no optimizer_experts_0_of_1"):
        trained(make(tmp_path / "other"), tmp_path / "checkpoint-2")
    with pytest.raises(ValueError, match=r"args\.save_on_each_node is True"):
        make(tmp_path, save_on_each_node=True)
    plain.model.model.save_pretrained(tmp_path / "headless")
    with pytest.raises(ValueError, match="lacks 1 tensors, first lm_head"):
        trained(make(tmp_path / "other"), tmp_path / "headless")
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    with pytest.raises(RuntimeError, match="has no _clip_grad_norm"):
        make(tmp_path)


def train_on_ranks(rank, num_ranks, experts_on, folder):
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": num_ranks, "LOCAL_WORLD_SIZE": num_ranks}
    os.environ.update({name: str(value) for name, value in own.items()}, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    group = dist.new_subgroups(experts_on)[0] if experts_on > 1 else None
    whole = trained(make(folder / "whole", group=group, eval_strategy="steps", eval_steps=2))
    heads = [torch.empty_like(whole.model.lm_head.weight) for _ in range(num_ranks)]
    dist.all_gather(heads, whole.model.lm_head.weight.detach())
    assert all(torch.equal(each, heads[0]) for each in heads)

    plain = trained(make(folder / "plain", kind=None, max_steps=1))
    unclipped = trained(make(folder / "unclipped", group=group, max_steps=1, max_grad_norm=0))
    assert first_norm(whole) == first_norm(unclipped) == pytest.approx(first_norm(plain), rel=LIMIT)

    resumed = trained(make(folder / "resumed", group=group), folder / "whole/checkpoint-2")
    assert_same_weights(resumed.model, whole.model)
    with pytest.raises(FileNotFoundError, match="on another number of ranks"):
        trained(make(folder / "other", group=None if group else dist.group.WORLD), folder / "whole/checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "experts_on"), [(2, 2), (2, 1), (4, 2)])
def test_replicas_stay_alike_and_resume(tmp_path, ranks, experts_on):
    assert exit_codes(train_on_ranks, ranks, tmp_path, ranks, experts_on, tmp_path) == [0] * ranks
