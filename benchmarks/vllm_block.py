"""Serves a small random model through an installed vLLM, with megamoe and with vLLM's own back ends, on one GPU.

It compares their log-probabilities, and times one whole MoE block: router, routed experts and shared expert.
Each model has one or two layers at full width, with the experts that one of eight ranks would hold.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from serving.checkpoints import Sizes, write_checkpoint
from serving.engine import MEGA_LAYER, MOST_TOKENS, Engine, distance, random_prompt

# Two correct back ends differ by 0.05 to 0.12, as vLLM's own do, and unrelated experts by about 1.
DISTANCE_LIMIT = 0.15
PROMPTS = 16  # The median gap of one prompt has a sampling error of about 6%.


class Way(NamedTuple):
    backend: str = "auto"  # the value of --moe-backend
    switch: str = ""  # the plug-in's setting MEGAMOE_VLLM_*, and its value

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


class Model(NamedTuple):
    family: str
    sizes: Sizes
    theirs: tuple[str, ...]  # back ends, without MEGAMOE_VLLM=1
    ours: tuple[Way, ...] = (Way(),)


_THEIR_ROUTER, _WEIGHT_ONLY = Way(switch="ROUTER=0"), ("marlin", "humming")
MODELS = {
    "v4-flash": Model(
        "deepseek-v4", Sizes(4096, 2048, 32, 6), ("auto", MEGA_LAYER), (Way(), Way(MEGA_LAYER), _THEIR_ROUTER)
    ),
    "qwen3-235b": Model("qwen3", Sizes(4096, 1536, 16, 8), ("auto", "deep_gemm"), (Way(), _THEIR_ROUTER)),
    # Qwen3's block, at the sizes of Qwen3-235B, Kimi K2.5, GLM-5 and GLM-4.7.
    "bf16": Model("qwen3-bf16", Sizes(4096, 1536, 16, 8), ("auto",)),
    "int4": Model("qwen3-int4", Sizes(7168, 2048, 48, 8, layers=1), _WEIGHT_ONLY),
    "nvfp4": Model("qwen3-nvfp4", Sizes(6144, 2048, 32, 8, layers=1), _WEIGHT_ONLY),
    "row-fp8": Model(
        "qwen3-row_fp8",
        Sizes(5120, 1536, 20, 8),
        ("triton", "cutlass", "humming"),
        (Way(), Way(switch="ROW_FP8_FP8=1")),
    ),
    "mxfp8": Model("qwen3-mxfp8", Sizes(4096, 1536, 16, 8), _WEIGHT_ONLY, (Way(), Way(switch="MXFP8_FP8=1"))),
    "mxfp4-bf16": Model("gpt-oss", Sizes(2880, 2880, 16, 4), ("triton", *_WEIGHT_ONLY), (Way(switch="MXFP4_BF16=1"),)),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS)[:2], help="what to serve")
    add("--tokens", nargs="+", type=int, default=[1, 16, 128, 512, 2048], help="batch sizes")
    add("--rounds", type=int, default=4, help="turns that each engine takes, in alternating order")
    add("--llm", type=json.loads, default={}, metavar="JSON", help="further arguments of vllm.LLM")
    options = parser.parse_args()
    if min(options.tokens) < 1 or max(options.tokens) > MOST_TOKENS:
        parser.error(f"--tokens is {options.tokens}; use integers from 1 to {MOST_TOKENS}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; use a positive integer")
    if not isinstance(options.llm, dict):
        parser.error(f"""--llm is {options.llm!r}; pass an object, such as '{{"enforce_eager": true}}'""")
    if not find_spec("vllm") or not torch.cuda.is_available():
        parser.error("this needs a GPU and vLLM; pip install vllm==0.35.0 on a machine with one")
    return options


def start_engines(name: str, folder: Path, stack: ExitStack, arguments: dict[str, Any]) -> dict[str, Engine]:
    model, engines = MODELS[name], {}
    checkpoint = write_checkpoint(folder / name, model.family, model.sizes)
    torch.cuda.empty_cache()
    for side, ways in (("vLLM", tuple(map(Way, model.theirs))), ("megamoe", model.ours)):
        for way in ways:
            # vLLM's warm-up would compile a kernel for every batch size. The untimed round covers those in use.
            environment = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
            if way.switch:
                setting, value = way.switch.split("=")
                environment[f"MEGAMOE_VLLM_{setting}"] = value
            log = folder / f"{name}, {side}, {way}.log"
            engine = Engine(checkpoint, log, side == "megamoe", environment, **arguments | {"moe_backend": way.backend})
            engines[f"{side}, {way}"] = stack.enter_context(engine)
    return engines


def warm_up(engines: list[Engine], tokens: list[int]) -> None:
    """Side by side, so that nothing is left to compile once the timing starts."""
    pending = [[engine.started, *(engine.ask_worker("time_block", count) for count in tokens)] for engine in engines]
    for engine, steps in zip(engines, pending, strict=True):
        for step in steps:
            if error := step.exception():
                sys.exit(f"{engine.log.read_text()[-3000:]}\n{engine.log.stem} failed: {error!r}")


def time_blocks(engines: dict[str, Engine], tokens: list[int], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {label: [] for label in engines}
    for count in tokens:
        turns: dict[str, list[float]] = {label: [] for label in engines}
        for round_ in range(rounds):
            for label in list(engines)[:: -1 if round_ % 2 else 1]:
                turns[label].append(engines[label].ask_worker("time_block", count).result())
        for label, each in turns.items():
            times[label].append(statistics.median(each))
    return times


def report(name: str, engines: dict[str, Engine], tokens: list[int], rounds: int) -> bool:
    """Returns whether every engine agrees with the first."""
    pending = [[engine.score(random_prompt(400, seed)) for seed in range(PROMPTS)] for engine in engines.values()]
    scores = [[score for prompt in prompts for score in prompt.result()] for prompts in pending]
    theirs = scores[: len(MODELS[name].theirs)]
    gaps = [[distance(each, other) for other in theirs] for each in scores]
    times = time_blocks(engines, tokens, rounds)
    best = [min(column) for column in zip(*(times[label] for label in times if label.startswith("vLLM")), strict=True)]
    print(f"\n{name} on {torch.cuda.get_device_name()}: microseconds of the block, by tokens")
    print(f"{'':32}" + "".join(f"{count:>9}" for count in tokens) + "   gap in log-probabilities to each of vLLM's")
    for (label, row), own_gaps in zip(times.items(), gaps, strict=True):
        print(f"{label:32}" + "".join(f"{time:9.1f}" for time in row) + "".join(f"{gap:9.3f}" for gap in own_gaps))
        if label.startswith("megamoe"):
            speed_ups = (fastest / ours for fastest, ours in zip(best, row, strict=True))
            print(f"{'  over the faster of vLLM':32}" + "".join(f"{each:8.3f}x" for each in speed_ups))
    return all(to_first <= DISTANCE_LIMIT for to_first, *_ in gaps)


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        models = {name: start_engines(name, Path(folder), stack, options.llm) for name in dict.fromkeys(options.models)}
        warm_up([engine for engines in models.values() for engine in engines.values()], options.tokens)
        agree = [report(name, engines, options.tokens, options.rounds) for name, engines in models.items()]
    if not all(agree):
        print(f"FAILED: an engine's log-probabilities are more than {DISTANCE_LIMIT} from the first's.")
    return int(not all(agree))


if __name__ == "__main__":
    sys.exit(main())
