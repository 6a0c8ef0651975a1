"""Times the forward and backward pass together, beside compiled PyTorch with grouped GEMMs.

One GPU holds an eighth of the model's experts. It also reports each one's memory: what the forward pass keeps for the
backward pass beyond its inputs, and the most that both passes add at any time, gradients included.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import megamoe
import torch
import torch.nn.functional as F
from command_line import parse_with_timing_flags
from megamoe import testing
from megamoe.bench.models import MODELS, model_name
from megamoe.bench.report import device_name

Layer = Callable[..., torch.Tensor]

_RANKS, _MIB = 8, 2**20
_MOST_DIFFERENCE = 2e-2  # Both round to BF16 several times.


def in_pytorch(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, l1: torch.Tensor, l2: torch.Tensor
) -> torch.Tensor:
    experts, slots = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(l1), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[slots // ids.shape[1]], l1.mT, offs=ends).chunk(2, 1)
    rows = F.grouped_mm(F.silu(gate) * up, l2.mT, offs=ends)
    return (rows[slots.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1).bfloat16()


def both_passes(layer: Layer, arguments: list[torch.Tensor], of_y: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(layer(*arguments), [each for each in arguments if each.requires_grad], of_y)


def kept_mib(layer: Layer, arguments: list[torch.Tensor]) -> float:
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(*arguments)
    inputs = {each.untyped_storage().data_ptr() for each in arguments}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in inputs) / _MIB


def peak_mib(call: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return torch.nan
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return (torch.cuda.max_memory_allocated(device) - before) / _MIB


def measure(sizes: tuple[int, ...], tokens: int, device: torch.device, repeats: int) -> str:
    hidden, intermediate, experts, topk = sizes
    generator = torch.Generator(device).manual_seed(0)
    x, ids, weights = testing.random_inputs(tokens, hidden, experts, topk, generator)
    matrices = testing.random_experts(experts, hidden, intermediate, generator, "bf16")
    arguments = [each.requires_grad_(each.is_floating_point()) for each in (x, ids.int(), weights, *matrices)]  # type: ignore[union-attr]
    torch.compiler.reset()  # Or it would stop compiling after a few sizes.
    with megamoe.get_symm_buffer_for_mega_moe(
        None, experts, tokens, topk, hidden, intermediate, device, token_dtype=torch.bfloat16
    ) as buffer:
        layers: list[Layer] = [partial(megamoe.moe, buffer=buffer), torch.compile(in_pytorch, dynamic=False)]
        of_y = torch.randn_like(x)
        calls = [partial(both_passes, layer, arguments, of_y) for layer in layers]
        errors = [testing.relative_error(*pair) for pair in zip(calls[0](), calls[1](), strict=True)]
        if not all(error <= _MOST_DIFFERENCE for error in errors):
            sys.exit(f"WRONG: at {tokens} tokens, the gradients differ from PyTorch's by {errors}")
        times: list[list[float]] = [[], []]
        for index in (0, 1, 1, 0):
            times[index].append(testing.time_us(calls[index], device, repeats))
        ours, theirs = map(statistics.median, times)
        memory = [kept_mib(layer, arguments) for layer in layers] + [peak_mib(call, device) for call in calls]
    return f"{tokens:7}{ours:12.0f}{theirs:12.0f}{theirs / ours:10.2f}" + "".join(f"{mib:12.1f}" for mib in memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", type=model_name, choices=list(MODELS), default="qwen3-235b", help="whose sizes")
    add("--sizes", nargs=4, type=int, metavar=("H", "I", "EXPERTS", "TOPK"), help="of this GPU's part, not a model's")
    options = parse_with_timing_flags(parser, [2048, 8192], repeats=10)
    device = options.device
    hidden, intermediate, experts, topk = MODELS[options.model]
    sizes = options.sizes or (hidden, intermediate, experts // _RANKS, min(topk, experts // _RANKS))
    print(f"Microseconds and MiB on {device_name(device)}")
    print(
        f"{'tokens':>7}{'megamoe':>12}{'PyTorch':>12}{'speed-up':>10}"
        + "".join(f"{each:>12}" for each in ("kept", "PyTorch's", "peak", "PyTorch's"))
    )
    for tokens in options.tokens:
        print(measure(sizes, tokens, device, options.repeats), flush=True)


if __name__ == "__main__":
    main()
