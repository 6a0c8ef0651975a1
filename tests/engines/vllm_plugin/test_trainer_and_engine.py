"""The loop of docs/rl.md: a block has the same bits in a transformers trainer and in vLLM, before and after a step."""

import pytest
import torch
from in_process import DEVICE, SIZES, block_of, configure, load, run, tokens
from layers import assert_same_bits
from megamoe.integrations.transformers import convert
from megamoe.integrations.vllm import router
from transformers import AutoModelForCausalLM
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize("masters", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"router_dtype": torch.bfloat16}),
        ("minimax-m2", {}),
        ("glm4", {"shared_expert": True}),
        ("deepseek-v3", {"shared_expert": True, "router_dtype": torch.bfloat16}),
    ],
)
def test_decoding_has_the_bits_of_the_training_batch(checkpoint, tmp_path, monkeypatch, family, options, masters):
    if family == "minimax-m2":  # vLLM's default reload fails on this model's norms.
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    folder, x = checkpoint(f"{family}-bf16", SIZES._replace(topk=3)), tokens(24)
    config = configure(folder)
    served = load(config)
    assert router.take_over([served]) == 1
    trained = AutoModelForCausalLM.from_pretrained(folder, dtype=masters).to(DEVICE).train()
    convert(trained, trainable=True, router=True, **options)

    def decoded():
        return torch.cat([run(config, block_of(served), token) for token in x.split(1)])

    before = block_of(trained)(x[None])[0]
    assert_same_bits(decoded(), before.detach())

    before.float().square().sum().backward()
    torch.optim.SGD(trained.parameters(), 1e-3).step()
    trained.save_pretrained(tmp_path)
    with set_current_vllm_config(config):
        reload_weights(config, served, None, str(tmp_path), True)
    after = block_of(trained)(x[None])[0].detach()
    assert (after != before).any(1).all()
    assert_same_bits(decoded(), after)
