"""Running engines. Each takes about a minute to start, so a test tries several things on one."""

import math
from concurrent.futures import as_completed
from contextlib import ExitStack

import pytest
from processes import free_port
from serving.checkpoints import Sizes
from serving.engine import MEGA_LAYER, Engine, distance, random_prompt
from vllm_block import DISTANCE_LIMIT

pytestmark = pytest.mark.gpu

SIZES = Sizes(hidden=1024, intermediate=512, experts=16, topk=4)
# vLLM's router for V4 takes a top-k of 6, and 2,880 is half a block short as gpt-oss's sizes are.
OTHER_SIZES = {"deepseek-v4": SIZES._replace(topk=6), "gpt-oss": SIZES._replace(hidden=2880, intermediate=576)}
PROMPT, SHORT_PROMPT, STEPS = random_prompt(300), random_prompt(6), 12
WAYS = [("deepseek-v4", MEGA_LAYER), ("deepseek-v4", "auto"), ("glm4", "auto"), ("gpt-oss", "auto")]
# Piecewise graphs for the prompt and full ones for decoding, with no wait for torch.compile.
GRAPHS = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1", "VLLM_DEEP_GEMM_WARMUP": "skip"}


@pytest.fixture
def start(checkpoint, tmp_path):
    engines = []

    def start(family, uses_megamoe=True, environment=None, **arguments):
        model, log = checkpoint(family, OTHER_SIZES.get(family, SIZES)), tmp_path / f"{len(engines)}.log"
        engines.append(stack.enter_context(Engine(model, log, uses_megamoe, GRAPHS | (environment or {}), **arguments)))
        return engines[-1]

    with ExitStack() as stack:
        yield start
        for engine in engines:
            print(engine.log.read_text()[-6000:])
        stack.__exit__(InterruptedError, InterruptedError(), None)  # Some have failed on purpose, and cannot stop.


def outputs(engine):
    """An eager prompt, then a short one and its continuation, which replay graphs."""
    return engine.score(PROMPT).result(), engine.generate(SHORT_PROMPT, STEPS).result()


@pytest.mark.parametrize(("family", "backend"), WAYS)
def test_serving_reloading_sleeping_and_failing(start, checkpoint, family, backend):
    own_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    engine = start(family, environment=own_process, moe_backend=backend, enable_sleep_mode=True)
    peer = start(family, uses_megamoe=False, moe_backend="marlin" if family == "gpt-oss" else "auto")
    first, other = (str(checkpoint(family, OTHER_SIZES.get(family, SIZES), seed)) for seed in (0, 1))
    engine.started.result(), peer.started.result()
    [line] = [line for line in engine.log.read_text().splitlines() if "Serving the routed experts" in line]
    assert "in 2 of 2 MoE layers" in line and line.endswith(f"in {0 if family == 'gpt-oss' else 2}.")
    routed = 1 if family == "deepseek-v4" else 2  # Its first layer goes by a hash.
    assert f"megamoe routes the tokens in {routed} of 2" in engine.log.read_text()

    scores, (tokens, decoded) = expected = outputs(engine)
    gap = distance(scores, peer.score(PROMPT).result())
    print(f"The gap to vLLM's own kernel is {gap:.4f}")
    assert 0 < gap <= DISTANCE_LIMIT
    assert distance(decoded, engine.score(SHORT_PROMPT + tokens).result()[-STEPS:]) <= DISTANCE_LIMIT

    before, _ = engine.ask_worker("count_calls").result()
    engine.generate(SHORT_PROMPT, STEPS).result()
    assert list(engine.ask_worker("count_calls").result()) == [before + 2 * STEPS, 0]

    engine.ask_worker("reload_weights", weights_path=other).result()
    assert distance(outputs(engine)[0], scores) > 2 * DISTANCE_LIMIT
    engine.ask_worker("reload_weights", weights_path=first).result()
    assert outputs(engine) == expected
    for level in (1, 2):
        engine.call("sleep", level).result(), engine.call("wake_up").result()
        if level == 2:
            engine.ask_worker("reload_weights").result()
        assert outputs(engine) == expected

    engine.ask_worker("fail_next_call").result()
    assert engine.generate(SHORT_PROMPT, 1).exception() is not None  # That is one step, from a graph.
    assert "CallFailedError: rank 0 began a call while another was running" in engine.log.read_text()


@pytest.mark.parametrize(("family", "backend"), [WAYS[0], ("glm4", "auto")])
def test_dummy_weights_with_vllms_routers(start, family, backend):
    engine = start(family, environment={"MEGAMOE_VLLM_ROUTER": "0"}, moe_backend=backend, load_format="dummy")
    engine.started.result()
    scores, (_, decoded) = outputs(engine)
    assert all(map(math.isfinite, scores + decoded)) and "in 2 of 2 MoE layers" in engine.log.read_text()


def test_what_it_cannot_serve_stops_the_engine_as_it_starts(start):
    with pytest.raises(NotImplementedError, match="drop --enable-lora"):
        start("qwen3", enable_lora=True).started.result()


def start_two_ranks(start, family, **arguments):
    """NCCL takes two ranks on one GPU if they seem to be on different hosts, and then uses sockets."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    one_gpu = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    arguments |= {"distributed_executor_backend": "external_launcher", "disable_custom_all_reduce": True}
    ranks = [
        start(family, True, meeting | one_gpu | loopback | {"RANK": rank, "NCCL_HOSTID": f"rank{rank}"}, **arguments)
        for rank in "01"
    ]
    alone = start(family, moe_backend=arguments.get("moe_backend", "auto"))
    on_both(engine.started for engine in (*ranks, alone))
    return ranks, alone


def on_both(futures):
    futures = list(futures)
    for future in as_completed(futures):  # A rank that has raised leaves the other waiting.
        future.result()
    return [future.result() for future in futures]


@pytest.mark.parametrize(("family", "backend"), [WAYS[0], ("glm4", "auto")])
def test_two_data_parallel_ranks_with_the_load_balancer_give_one_ranks_bits(start, family, backend):
    balancer = {"num_redundant_experts": 2, "window_size": 8, "step_interval": 8, "use_async": False}
    balancing = {"enable_eplb": True, "eplb_config": balancer | {"communicator": "torch_gloo"}}
    ranks, alone = start_two_ranks(start, family, moe_backend=backend, data_parallel_size=2, **balancing)
    prompts = PROMPT, PROMPT[::-1]
    expected = [alone.score(prompt).result() for prompt in prompts]
    assert on_both(map(Engine.score, ranks, prompts)) == expected

    # Rank 1 is idle for most of these steps, during which experts move.
    placement = ranks[0].ask_worker("expert_placement").result()
    (tokens, decoded), _ = on_both(map(Engine.generate, ranks, [SHORT_PROMPT] * 2, (2 * STEPS, 2)))
    assert ranks[0].ask_worker("expert_placement").result() != placement
    assert distance(decoded, alone.score(SHORT_PROMPT + tokens).result()[-len(tokens) :]) <= DISTANCE_LIMIT
    assert on_both(map(Engine.score, ranks, prompts)) == expected


def test_two_tensor_parallel_ranks(start):
    ranks, alone = start_two_ranks(start, "glm4", tensor_parallel_size=2)
    scores, same = on_both(map(Engine.score, ranks, [PROMPT] * 2))
    assert scores == same and distance(scores, alone.score(PROMPT).result()) <= DISTANCE_LIMIT
    (tokens, decoded), _ = on_both(map(Engine.generate, ranks, [SHORT_PROMPT] * 2, [STEPS] * 2))
    assert distance(decoded, alone.score(SHORT_PROMPT + tokens).result()[-STEPS:]) <= DISTANCE_LIMIT
