"""What the blocks compute, once SGLang has loaded a checkpoint."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import megamoe
import pytest
import torch
from layers import assert_same_bits
from megamoe import testing
from megamoe.checkpoint import Checkpoint
from sglang_on_cpu import (
    CAPACITY,
    SIZES,
    SchedulerOutputStreamer,
    SharedExpertsConfig,
    block_of,
    load,
    route,
    run,
    start,
    tokens,
)
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.usefixtures("one_rank")


def random_inputs(count):
    return testing.random_inputs(count, SIZES.hidden, SIZES.experts, SIZES.topk, torch.Generator().manual_seed(0))


def run_experts(experts, x, ids, weights, **options):
    """Past the router, so that the routing is the test's."""
    sizes = {"hidden_size": SIZES.hidden, "intermediate_size": SIZES.intermediate, "top_k": SIZES.topk}
    return route.run_mega_routed_experts(experts, x, ids, weights, num_tokens=len(x), **sizes, **options)


@pytest.mark.parametrize(
    ("family", "encoding", "shared_slots"),
    [
        ("qwen3", "block_fp8", 0),
        ("deepseek-v3", "block_fp8", 0),
        ("deepseek-v3", "block_fp8", 1),
        ("qwen2_moe", "bf16", 0),
    ],
)
def test_the_whole_block_matches_transformers(checkpoint, caplog, family, encoding, shared_slots):
    """SGLang can put a shared expert among each rank's routed ones."""
    layout = SharedExpertsConfig(num_fused_shared_experts=shared_slots)
    choosing = mock.patch("sglang.srt.model_loader.loader.resolve_model_shared_experts", return_value=layout)
    with caplog.at_level(logging.INFO, "sglang.megamoe"), choosing:
        model, x = load(checkpoint(family)), tokens(40)
    assert block_of(model).experts.num_fused_shared_experts == shared_slots
    assert "megamoe routes the tokens in 1 of 1" in caplog.text
    assert f"with megamoe {megamoe.__version__} in 1 of 1 MoE layers ({encoding})" in caplog.text
    with torch.no_grad():
        expected = block_of(AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype=torch.bfloat16))(x[None])[0]
    y = run(model, x)
    # Routers round differently, so a near tie may send one token to another expert.
    others = (y - expected).norm(dim=1).argsort()[:-1]
    assert y.isfinite().all() and testing.relative_error(y[others], expected[others]) <= testing.REFERENCE_LIMIT


def test_deepseek_v4_has_the_bits_that_megamoes_own_loader_gives(checkpoint):
    """The tokens are large enough for the clamp to act."""
    folder, x = checkpoint("deepseek-v4"), 8 * tokens(40)
    block, stored = block_of(model := load(folder)), Checkpoint(folder)
    _, ids, weights = random_inputs(40)
    # SGLang has this router and this shared expert only for the GPU.
    block.topk.forward = mock.Mock(return_value=mock.Mock(topk_ids=ids, topk_weights=weights))
    block.shared_experts.forward = mock.Mock(return_value=x)
    y = run(model, x)
    with megamoe.get_symm_buffer_for_mega_moe(None, 8, 40, 2, 256, 128, "cpu") as buffer, torch.inference_mode():
        [layer] = stored.load(buffer, progress=False).values()
        assert_same_bits(y, layer(x, ids, 1.5 * weights) + x)


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_dummy_weights_and_an_idle_rank(checkpoint, family):
    model = load(checkpoint(family), "dummy")
    assert run(model, tokens(0)).shape == (0, SIZES.hidden)
    assert run(model, tokens(3)).isfinite().all()


def test_the_load_balancer_can_move_an_expert_by_its_slices(checkpoint):
    block = block_of(load(checkpoint("qwen3")))
    x, ids, weights = random_inputs(40)
    before = run_experts(block.experts, x, ids, weights)
    for each in block.get_moe_weights():
        each.copy_(each.roll(1, 0))
    assert_same_bits(run_experts(block.experts, x, (ids + 1) % SIZES.experts, weights), before)


def test_nothing_else_reads_or_writes_packed_weights(checkpoint):
    model = load(checkpoint("deepseek-v3"))
    experts, before = block_of(model).experts, run(model, tokens(CAPACITY))
    with pytest.raises(RuntimeError, match="more tokens than SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK=64"):
        run(model, tokens(CAPACITY + 1))
    with pytest.raises(RuntimeError, match="has left its Mega MoE route"):
        experts.run_moe_core(mock.Mock())
    with pytest.raises(RuntimeError, match="loading cannot replace them"):
        model.load_weights([("model.layers.0.mlp.experts.0.down_proj.weight_scale_inv", torch.ones(2, 1))])
    experts.quant_method.process_weights_after_loading(experts)
    assert_same_bits(run(model, tokens(CAPACITY)), before)


@pytest.mark.parametrize("option", [{"activation": "relu2"}, {"activation_clamp": 3.0}, {"inputs_staged": True}])
def test_an_option_that_would_be_dropped_raises(checkpoint, option):
    experts = block_of(load(checkpoint("qwen3"))).experts
    with pytest.raises(NotImplementedError, match=f"passed {next(iter(option))}"):
        run_experts(experts, *random_inputs(4), **option)


def on_two_ranks(rank, meeting_point, folder):
    start(meeting_point, rank, 2)
    model = load(folder)
    outputs = [run(model, tokens(count, rank)).float().numpy() for count in (9 + rank, 5 * rank)]
    torch.distributed.barrier()
    block_of(model).experts.megamoe._tag += rank  # As if the ranks were in different layers.
    assert run(model, tokens(3)).isnan().all()
    streamer = mock.Mock()
    with pytest.raises(megamoe.CallFailedError, match="restart of the engine"):
        SchedulerOutputStreamer.stream_output(streamer, [], False)
    assert not streamer.method_calls
    return outputs


def test_two_ranks_give_the_bits_of_one_and_send_no_tokens_after_a_failure(checkpoint, tmp_path):
    folder = checkpoint("qwen3")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(on_two_ranks, range(2), [f"file://{tmp_path}/store"] * 2, [folder] * 2))
    model = load(folder)
    for rank, outputs in enumerate(results):
        for y in outputs:
            assert_same_bits(torch.from_numpy(y).bfloat16(), run(model, tokens(len(y), rank)))
