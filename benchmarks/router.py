"""Times `megamoe.route` beside PyTorch's gate GEMM alone, and beside the whole router in compiled PyTorch."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import megamoe
import torch
from command_line import parse_with_timing_flags
from megamoe import testing
from megamoe._router.rule import scores_of
from megamoe.bench.models import MODELS, model_name
from megamoe.bench.report import device_name

FORMS: dict[str, dict[str, Any]] = {
    "v4-pro": {"scoring": "sqrtsoftplus", "scale": 2.5},
    "v4-flash": {"scoring": "sqrtsoftplus", "scale": 1.5},
    "v3": {"scoring": "sigmoid", "num_groups": 8, "topk_groups": 4, "scale": 2.5},
    "qwen3-235b": {"scoring": "softmax"},
}
_CHECKED_TOKENS = 64


def in_pytorch(
    x: torch.Tensor,
    gate: torch.Tensor,
    topk: int,
    scoring: str,
    selection_bias: torch.Tensor | None,
    num_groups: int = 1,
    topk_groups: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = scores_of((x @ gate.T).float(), scoring)
    merits = scores if selection_bias is None else scores + selection_bias
    if topk_groups < num_groups:
        grouped = merits.unflatten(1, (num_groups, -1))
        dropped = grouped.topk(2).values.sum(2).topk(num_groups - topk_groups, largest=False).indices
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    weights = scores.gather(1, ids := merits.topk(topk).indices)
    return ids, weights * (scale / weights.sum(1, keepdim=True))


def measure(model: str, tokens: int, device: torch.device, repeats: int) -> list[float]:
    hidden, _, experts, topk = MODELS[model]
    draw = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    x, gate, form = draw(tokens, hidden).bfloat16(), (draw(experts, hidden) / hidden**0.5).bfloat16(), FORMS[model]
    bias = None if form["scoring"] == "softmax" else draw(experts) / 20
    arguments: dict[str, Any] = {**form, "selection_bias": bias}

    ours = partial(megamoe.route, x, gate, topk, **arguments)
    ids, weights = (each[:_CHECKED_TOKENS] for each in ours())
    expected_ids, expected = megamoe.reference.route(x[:_CHECKED_TOKENS], gate, topk, **arguments)
    same = (ids == expected_ids).all(1)
    if (~same).sum() > len(ids) // 32 or not testing.relative_error(weights[same], expected[same]) <= 1e-4:
        sys.exit(f"WRONG: route differs from the reference on {model} at {tokens} tokens")

    torch.compiler.reset()  # Or it would stop compiling after a few sizes.
    compiled = partial(torch.compile(in_pytorch, dynamic=False), x, gate, topk, **arguments)
    calls: list[Callable[[], object]] = [ours, partial(torch.mm, x, gate.T), compiled]
    times: list[list[float]] = [[] for _ in calls]
    for index in (0, 1, 2, 2, 1, 0):
        times[index].append(testing.time_us(calls[index], device, repeats))
    return [statistics.median(each) for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", type=model_name, choices=list(FORMS), default=list(FORMS), help="whose routers")
    options = parse_with_timing_flags(parser, [1, 16, 128, 512, 2048, 8192], repeats=20)
    device = options.device
    print(f"Microseconds on {device_name(device)}")
    print(f"{'model':11}{'tokens':>7}{'route':>12}{'gate GEMM':>12}{'compiled':>12}  route / gate GEMM")
    for model in options.models:
        for tokens in options.tokens:
            times = measure(model, tokens, device, options.repeats)
            print(f"{model:11}{tokens:7}{''.join(f'{us:12.1f}' for us in times)}{times[0] / times[1]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
