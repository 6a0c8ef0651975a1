"""Several ranks as processes, in vLLM's own groups. Each rank's result is compared with that of one rank alone."""

import os

import pytest
import torch
from blocks import FAMILIES, MEGA
from in_process import DEVICE, SIZES, assert_close, block_of, configure, load, ranks, run, run_experts, tokens
from layers import Layer, assert_same_bits
from megamoe.integrations.vllm import buffers, refusals
from megamoe.transports import nvshmem, topology
from processes import exit_codes
from vllm import distributed
from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

pytestmark = pytest.mark.usefixtures("one_rank")

WHOLE_MODELS = ("qwen3", "glm4", "gpt-oss", "minimax-m2", "deepseek-v3")
TOKENS = 33  # The tensor-parallel ranks' shares are then unequal.


def on_rank(rank, scenario, data, tensor, folders, expected):
    with ranks(rank, data, tensor):

        def configure_rank(family, **arguments):
            config = configure(folders[family], **arguments)
            parallel = config.parallel_config
            parallel.tensor_parallel_size, parallel.data_parallel_size = tensor, data
            parallel.data_parallel_rank = rank // tensor
            return config

        scenario(rank, configure_rank, {name: y.to(DEVICE) for name, y in expected.items()})


def assert_passes(scenario, data, tensor, checkpoint, folder):
    folders, expected = {"deepseek-v4": checkpoint("deepseek-v4")}, {}
    for name in WHOLE_MODELS:
        folders[name] = checkpoint(name, SIZES._replace(intermediate=256))  # A shared expert can then be sharded.
        config = configure(folders[name])
        expected[name] = run(config, block_of(load(config)), tokens(TOKENS)).cpu()
    codes = exit_codes(on_rank, data * tensor, folder, scenario, data, tensor, folders, expected)
    assert codes == [0] * data * tensor


def run_on_each(config, block, counts):
    """Each data-parallel rank runs the first of the tokens."""
    own = counts[config.parallel_config.data_parallel_rank]
    return run(config, block, tokens(TOKENS)[:own], num_tokens_across_dp=torch.tensor(counts, dtype=torch.int32))


def assert_router_gives_close(y, expected):
    """A gate's matmul may round differently in a batch of another size."""
    assert y.shape == expected.shape
    if len(y) > 1:
        assert_close(y, expected)


def move_experts(block):
    """As the load balancer does, followed by what its map then does to the ids."""
    inputs = Layer(DEVICE).inputs(20)
    before, order = run_experts(block, inputs), torch.tensor([5, 0, 7, 2, 1, 6, 3, 4])
    group, weights = distributed.get_ep_group(), [list(block.experts.get_expert_weights())]
    spare = [torch.empty_like(part) for part in weights[0]]
    communicator = create_eplb_communicator(group, "torch_gloo", weights, spare)
    rearrange_expert_weights_inplace(torch.arange(8)[None], order[None], weights, spare, group.cpu_group, communicator)
    moved = inputs._replace(topk_idx=order.argsort().to(DEVICE)[inputs.topk_idx])
    assert_same_bits(run_experts(block, moved), before)
    assert not torch.equal(run_experts(block, inputs), before)


def data_parallel(rank, configure_rank, expected):
    for name, y in expected.items():
        config = configure_rank(name)
        block = block_of(load(config))
        assert_same_bits(run_on_each(config, block, [TOKENS, TOKENS]), y)
        for busy in range(2):  # An idle rank runs one dummy token.
            got = run_on_each(config, block, [TOKENS if each == busy else 1 for each in range(2)])
            assert torch.equal(got, y) if rank == busy else len(got) == 1
        move_experts(block)

    family = FAMILIES["deepseek-v4"]
    layer, config = family.layer(), configure_rank("deepseek-v4")
    family.configure = lambda checkpoint: config
    block, inputs = family.load(family.build(None, MEGA), layer).block, layer.inputs((32, 0)[rank])
    assert_same_bits(run_experts(block, inputs), layer.expected(inputs))
    move_experts(block)

    refusals._why_unmappable.cache_clear()
    topology.Place.here = staticmethod(lambda device: topology.Place(f"node{rank}", ""))
    with pytest.raises(NotImplementedError, match=r"rank 1 on another machine.*--pipeline-parallel-size"):
        load(configure_rank("qwen3"))
    has_relay = DEVICE.type == "cpu" or not nvshmem.why_no_relay()
    for transport in ("collective", "nvshmem")[: 1 + has_relay]:
        os.environ[buffers.TRANSPORT] = transport
        block = block_of(load(config := configure_rank("glm4")))
        assert_same_bits(run_on_each(config, block, [TOKENS, TOKENS]), expected["glm4"])
        buffer = block.experts.routed_experts.quant_method.megamoe.buffers.current(DEVICE)
        assert buffer.transport == transport and (transport == "collective" or buffer.count_bytes_sent() > 0)


def tensor_parallel(rank, configure_rank, expected):
    """Every rank has every token, and vLLM adds up the ranks' parts in BF16."""
    for name, y in expected.items():
        config = configure_rank(name)
        assert_close(run(config, block_of(load(config)), tokens(TOKENS)), y)
    with pytest.raises(NotImplementedError, match="sharded over 2 ranks; add --enable-expert-parallel"):
        load(configure_rank("gpt-oss", enable_expert_parallel=False))
    with pytest.raises(NotImplementedError, match="use --expert-placement-strategy linear"):
        load(configure_rank("glm4", expert_placement_strategy="round_robin"))
    with pytest.raises(NotImplementedError, match=r"--eplb-config\.num_redundant_experts 1"):
        load(configure_rank("qwen3", hf_overrides={"num_experts": 7}))


def data_and_tensor_parallel(rank, configure_rank, expected):
    """MiniMax and GLM have no sequence parallelism, so two ranks have the same tokens. The others deal them out."""
    for name, y in expected.items():
        config = configure_rank(name)
        block = block_of(load(config))
        assert block.experts.moe_config.is_sequence_parallel == (name not in ("glm4", "minimax-m2"))
        assert bool(block.experts.routed_experts.quant_method.megamoe.shared) == (name == "deepseek-v3")
        for counts in ([TOKENS, 20], [1, TOKENS]):
            assert_router_gives_close(run_on_each(config, block, counts), y[: counts[rank // 2]])


@pytest.mark.parametrize(
    ("scenario", "data", "tensor"), [(data_parallel, 2, 1), (tensor_parallel, 1, 2), (data_and_tensor_parallel, 2, 2)]
)
def test_ranks(checkpoint, tmp_path, monkeypatch, scenario, data, tensor):
    monkeypatch.setenv("MEGAMOE_VLLM_TIMEOUT_S", "30")
    if DEVICE.type == "cuda" and tensor > 1:
        pytest.skip("vLLM's own collectives need a GPU for each rank; hide the GPU to run this on the CPU")
    assert_passes(scenario, data, tensor, checkpoint, tmp_path)
