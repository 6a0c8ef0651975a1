"""Measurements that the sweep does not make, on one GPU. With no names, it makes them all."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import megamoe
import torch
import torch.distributed as dist
from cases import CLAMP, Batch, Experts
from contenders import CONTENDERS, Pair, fused_call, why_missing
from links import in_flight, overlap, pushes, spread
from megamoe import testing, unfused
from megamoe._runtime.devices import resolve_device
from megamoe.bench.models import MODELS, VARIANTS, Variant, model_name
from round_trips import round_trips

SIZES = (1, 16, 128, 512, 2048, 8192)


def in_turns(batch: Batch, calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median of six timings each, in both orders, so that no call always finds the card warmer."""
    times: list[list[float]] = [[] for _ in calls]
    for index in [*range(len(calls)), *reversed(range(len(calls)))] * 3:
        batch.rest()
        times[index].append(testing.time_us(calls[index], batch.experts.device))
    return [statistics.median(each) for each in times]


def bf16_call(batch: Batch) -> Callable[..., torch.Tensor]:
    experts = batch.experts
    inputs = batch.x, batch.topk_idx, batch.topk_weights
    return partial(megamoe.moe, *inputs, experts.l1, experts.l2, experts.buffer(len(batch.x)), activation_clamp=CLAMP)


def stages(experts: Experts) -> None:
    """The unfused path, a kernel at a time, each with a cold L2."""

    def stage_times(tokens: int) -> dict[str, float]:
        batch, buffer = experts.batch(tokens), experts.buffer(tokens)
        x = megamoe.quantize_fp8(batch.x)
        received = unfused.dispatch(x, batch.topk_idx, batch.topk_weights, buffer)
        counts = received.rows_per_expert
        gate_up = unfused.grouped_gemm(received.tokens, experts.l1, counts)
        hidden = unfused.swiglu(gate_up, received.routing_weights, counts, activation_clamp=CLAMP)
        rows = unfused.grouped_gemm(hidden, experts.l2, counts)
        steps: dict[str, Callable[[], object]] = {
            "dispatch": lambda: unfused.dispatch(x, batch.topk_idx, batch.topk_weights, buffer),
            "GEMM 1": lambda: unfused.grouped_gemm(received.tokens, experts.l1, counts),
            "SwiGLU": lambda: unfused.swiglu(gate_up, received.routing_weights, counts, activation_clamp=CLAMP),
            "GEMM 2": lambda: unfused.grouped_gemm(hidden, experts.l2, counts),
            "combine": lambda: unfused.combine(rows, received, buffer),
        }
        return {name: testing.time_us(step, experts.device) for name, step in steps.items()}

    for tokens in (1, 128, 2048, 8192):
        print(f"{tokens:5} tokens:", ", ".join(f"{name} {us:.0f} us" for name, us in stage_times(tokens).items()))


def capacity(experts: Experts) -> None:
    """One token in a small buffer and a large one, and a batch ten times the usual largest."""
    one = experts.batch(1)
    calls = [fused_call(one, experts.buffer(size)) for size in (1, 8192)]
    rounds = [[testing.time_us(call, experts.device) for call in calls] for _ in range(5)]
    small, large = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"1 token: {small:.1f} us at capacity 1, {large:.1f} us at 8,192 ({large / small - 1:+.1%})")

    # The same tokens in all, so that both runs are as long and meet the power limit alike.
    usual, tenfold = (
        testing.time_us(fused_call(experts.batch(tokens), experts.buffer(tokens)), experts.device, repeats, warm_ups=1)
        for tokens, repeats in ((8192, 30), (81920, 3))
    )
    print(f"8,192 tokens {usual:.0f} us, 81,920 tokens {tenfold:.0f} us ({tenfold / usual:.1f}x)")


def bf16(experts: Experts) -> None:
    """`moe` from BF16 against the call on FP8 tokens, taking turns."""
    for tokens in (1, 128, 1024, 2048, 4096, 8192):
        batch = experts.batch(tokens)
        fp8_us, bf16_us = in_turns(batch, [fused_call(batch, experts.buffer(tokens)), bf16_call(batch)])
        print(f"{tokens:5} tokens: {fp8_us:.1f} us from FP8, {bf16_us:.1f} us from BF16 ({bf16_us / fp8_us - 1:+.1%})")


def chain(experts: Experts) -> None:
    """Eight layers in one graph, each on the last one's output and on the next experts, at one token."""
    batch, buffer, graph, num_layers = experts.batch(1), experts.buffer(1), torch.cuda.CUDAGraph(), 8
    x, choices = batch.x, torch.arange(num_layers * experts.topk, device=experts.device) % experts.count
    with torch.cuda.graph(graph):
        for ids in choices.view(num_layers, 1, -1):
            x = megamoe.moe(x, ids, batch.topk_weights, experts.l1, experts.l2, buffer, activation_clamp=CLAMP)
    print(f"{in_turns(batch, [graph.replay])[0] / num_layers:.1f} us a layer")


def variants(experts: Experts) -> None:
    """Each other activation, and biases, against the plain call, taking turns."""
    plain, generator = Variant(), torch.Generator(experts.device).manual_seed(0)
    kinds = {
        "plain": plain,
        "alpha and beta": VARIANTS["gpt-oss-120b"]._replace(biases=False),
        "swiglustep": plain._replace(activation="swiglustep"),
        "situ": VARIANTS["kimi-k3"],
        "biases": plain._replace(biases=True),
    }
    sizes = experts.count, experts.hidden, experts.intermediate
    for tokens in SIZES:
        batch = experts.batch(tokens)
        call = bf16_call(batch)
        plain_us, *others = in_turns(
            batch, [partial(call, **kind.keywords(*sizes, generator)) for kind in kinds.values()]
        )
        costs = (f"{name} {us / plain_us - 1:+.1%}" for name, us in zip(list(kinds)[1:], others, strict=True))
        print(f"{tokens:5} tokens: plain {plain_us:.1f} us,", ", ".join(costs))


def padding(experts: Experts) -> None:
    """gpt-oss's H = I = 2,880 against 3,072: the share of its TFLOPS, which is also that of its weight bandwidth."""
    ragged = MODELS["gpt-oss-120b"]
    whole = ragged._replace(hidden=3072, intermediate_hidden=3072)
    layers = [Experts("gpt-oss-120b", experts.device, shape) for shape in (ragged, whole)]
    for tokens in SIZES:
        batch = layers[0].batch(tokens)
        wider = replace(layers[1].batch(tokens), topk_idx=batch.topk_idx)
        ragged_us, whole_us = in_turns(batch, [bf16_call(batch), bf16_call(wider)])
        share = (ragged.hidden / whole.hidden) ** 2 * whole_us / ragged_us
        print(f"{tokens:5} tokens: {ragged_us:.1f} us against {whole_us:.1f} us ({share:.1%})")


def block_fp8(experts: Experts) -> None:
    """Block-FP8 experts against vLLM's, taking turns."""
    if reason := why_missing("vllm-block-fp8", experts.device):
        return print(f"SKIPPED: {reason}")
    contenders = [CONTENDERS[name](experts) for name in ("fused-block-fp8", "vllm-block-fp8")]
    for tokens in SIZES:
        batch = experts.batch(tokens)
        our_us, their_us = in_turns(batch, [make_call(batch) for make_call in contenders])
        print(f"{tokens:5} tokens: {our_us:.1f} us against vLLM's {their_us:.1f} us ({their_us / our_us:.2f}x)")


def _fp8_matmul(rows: torch.Tensor, weights: Pair) -> torch.Tensor:
    """With one scale a tensor, which is the quickest form."""
    unit = weights[1].new_ones(())
    return torch._scaled_mm(rows, weights[0].T, unit, weights[1], out_dtype=torch.bfloat16)


def _add_pytorch_expert(y: torch.Tensor, x: torch.Tensor, w1: Pair, w2: Pair) -> torch.Tensor:
    gate, up = _fp8_matmul(x.to(torch.float8_e4m3fn), w1).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate.clamp(max=CLAMP)) * up.clamp(-CLAMP, CLAMP)
    return y.add_(_fp8_matmul(hidden.to(torch.float8_e4m3fn), w2))


def shared(experts: Experts) -> None:
    """A block-FP8 shared expert in the launch, against the routed layer and then that expert in compiled PyTorch."""
    device = experts.device
    stored = testing.random_experts(1, experts.hidden, experts.intermediate, torch.Generator(device), "block_fp8")
    for _, scales in stored:
        scales.fill_(scales.mean())  # PyTorch can then take the same weights.
    l1, l2 = megamoe.transform_weights_for_mega_moe(*stored)
    w1, w2 = ((codes[0], scales[0, 0, 0]) for codes, scales in stored)
    add_expert = torch.compile(_add_pytorch_expert, dynamic=True)

    def compare(batch: Batch) -> str:
        routed = bf16_call(batch)
        fused = partial(routed, shared_l1_weights=l1, shared_l2_weights=l2)
        rows = [torch.randn(len(batch.x), w[0].shape[1], device=device).to(torch.float8_e4m3fn) for w in (w1, w2)]

        def apart() -> torch.Tensor:
            return add_expert(routed(), batch.x, w1, w2)

        if not (error := testing.relative_error(apart(), fused())) <= testing.REFERENCE_LIMIT:
            raise SystemExit(f"the two ways are {error:.2e} apart")

        def then_matmuls() -> object:
            return routed(), _fp8_matmul(rows[0], w1), _fp8_matmul(rows[1], w2)

        routed_us, fused_us, *others = in_turns(batch, [routed, fused, apart, then_matmuls])
        whole, matmuls = (f"{us:.1f} us ({us / fused_us:.2f}x)" for us in others)
        return f"routed {routed_us:.1f} us, fused {fused_us:.1f} us, then PyTorch {whole}, its matmuls alone {matmuls}"

    for tokens in SIZES:
        print(f"{tokens:5} tokens: {compare(experts.batch(tokens))}")


def portable(experts: Experts) -> None:
    """The portable back end against wgmma, taking turns; also with the shared memory of sm_120."""
    for tokens in SIZES:
        batch = experts.batch(tokens)
        call = fused_call(batch, experts.buffer(tokens))
        choices = [megamoe.use_backend("portable", shared_memory_kib=kib) for kib in (None, 99)]
        wgmma_us, *others = in_turns(batch, [call, *(choice(call) for choice in choices)])
        whole, limited = (f"{us:.1f} us ({us / wgmma_us:.2f}x)" for us in others)
        print(f"{tokens:5} tokens: wgmma {wgmma_us:.1f} us, portable {whole}, in 99 KiB {limited}")


def collective(experts: Experts) -> None:
    """The collective transport on one rank of NCCL, which has its kernels and copies but no link, taking turns."""
    dist.init_process_group("nccl", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1)
    for tokens, chunks in (*((size, 1) for size in SIZES), (8192, 4), (8192, 16)):
        batch = experts.batch(tokens)
        with experts.buffer(tokens, dist.group.WORLD, transport="collective", chunk_tokens=tokens // chunks) as buffer:
            call, graph = fused_call(batch, buffer), torch.cuda.CUDAGraph()
            if is_fixed := tokens <= buffer.config.collective_tokens()[0]:
                with torch.cuda.graph(graph):
                    call()
            times = in_turns(batch, [fused_call(batch, experts.buffer(tokens)), graph.replay if is_fixed else call])
            graph.reset()
        how = "a graph" if is_fixed else f"chunks of {tokens // chunks}"
        print(f"{tokens:5} tokens: symmetric {times[0]:.0f} us, collective {times[1]:.0f} us in {how}")
    dist.destroy_process_group()


def host(experts: Experts) -> None:
    """Host time of an eager call."""
    batch, buffer = experts.batch(1), experts.buffer(1)
    calls = {"moe": bf16_call(batch), "fp8_fp4_mega_moe": fused_call(batch, buffer)}
    for name, call in calls.items():
        times = []
        for _ in range(300):
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        buffer.check()
        print(f"{name}: {1e6 * statistics.median(times):.1f} us")


def transform(experts: Experts) -> None:
    """The weight transform, validation included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    packed = megamoe.transform_weights_for_mega_moe(experts.w1, experts.w2)
    torch.cuda.synchronize()
    seconds, extra = time.perf_counter() - began, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    print(f"{len(packed[0][0])} experts: {seconds:.3f} s, {extra / 2**20:.0f} MiB beyond input and output")


MEASUREMENTS = {
    function.__name__: function
    for function in (
        stages,
        capacity,
        bf16,
        chain,
        variants,
        padding,
        block_fp8,
        shared,
        portable,
        collective,
        spread,
        host,
        overlap,
        pushes,
        in_flight,
        round_trips,
        transform,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASUREMENTS))
    parser.add_argument("--model", type=model_name, choices=list(MODELS), default="v4-pro")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MEASUREMENTS):
        parser.error(f"NAME is {', '.join(unknown)}; use {', '.join(MEASUREMENTS)}")
    try:
        experts = Experts(options.model, resolve_device("cuda"))
    except ValueError as error:
        parser.error(str(error))
    print(f"{options.model}, {experts.count} experts, on {torch.cuda.get_device_name()}")
    for name in options.names or MEASUREMENTS:
        print(f"\n{name}: {MEASUREMENTS[name].__doc__}", flush=True)
        MEASUREMENTS[name](experts)


if __name__ == "__main__":
    main()
