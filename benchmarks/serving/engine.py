"""An engine in a process of its own, since the plug-in changes vLLM for good. Each method returns a future."""

import multiprocessing
import os
import random
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from serving.checkpoints import VOCABULARY

MOST_TOKENS = 2048
MEGA_LAYER = "deep_gemm_mega_moe"

_DEFAULTS = {
    "enable_expert_parallel": True,
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_batched_tokens": MOST_TOKENS,
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
    "compilation_config": {"cudagraph_capture_sizes": [1, 8]},
    # Engines share the GPU, so they cannot each measure what is free.
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.02,
    "worker_extension_cls": "serving.probe.Probe",
}

_llm: Any = None  # in the engine's process


def _start(log: Path, environment: dict[str, str], arguments: dict[str, Any]) -> None:
    global _llm
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    from vllm import LLM

    _llm = LLM(**arguments)


def _generate(prompt: list[int], num_tokens: int) -> tuple[list[int], list[float]]:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=num_tokens, logprobs=0, ignore_eos=True, detokenize=False)
    [result] = _llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    return tokens, [at[token].logprob for token, at in zip(tokens, result.outputs[0].logprobs, strict=True)]


def _score(prompt: list[int]) -> list[float]:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    [result] = _llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
    return [at[token].logprob for token, at in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]


def _call(method: str, *arguments: object, **options: object) -> Any:
    return getattr(_llm, method)(*arguments, **options)


def _ask_worker(method: str, *arguments: object, **options: object) -> Any:
    return _llm.collective_rpc(method, args=arguments, kwargs=options)[0]


def _stop() -> None:
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()


class Engine:
    def __init__(
        self, model: Path, log: Path, uses_megamoe: bool, environment: dict[str, str] | None = None, **arguments: Any
    ) -> None:
        """`arguments` are those of vllm.LLM. The engine core shares the process, unless `environment` says not."""
        switches = {"MEGAMOE_VLLM": str(int(uses_megamoe)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self.log = log
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._submit(
            _start, log, switches | (environment or {}), _DEFAULTS | {"model": str(model)} | arguments
        )

    def _submit(self, function: Callable[..., Any], *arguments: object, **options: object) -> Future[Any]:
        return self._process.submit(function, *arguments, **options)

    def generate(self, prompt: list[int], num_tokens: int) -> Future[tuple[list[int], list[float]]]:
        """The greedy continuation, and its log-probabilities."""
        return self._submit(_generate, prompt, num_tokens)

    def score(self, prompt: list[int]) -> Future[list[float]]:
        """The log-probability of each token but the first."""
        return self._submit(_score, prompt)

    def call(self, method: str, *arguments: object, **options: object) -> Future[Any]:
        return self._submit(_call, method, *arguments, **options)

    def ask_worker(self, method: str, *arguments: object, **options: object) -> Future[Any]:
        return self._submit(_ask_worker, method, *arguments, **options)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        processes = list(self._process._processes.values())
        if kind is None:
            self._submit(_stop).result()
        for process in processes:  # After an error, a rank may be waiting for another.
            process.kill()
        self._process.shutdown()


def random_prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(2, VOCABULARY), k=length)


def distance(first: Sequence[float], second: Sequence[float]) -> float:
    """The median gap between log-probabilities. A few are far apart in any two runs, where a router meets a tie."""
    return statistics.median(abs(a - b) for a, b in zip(first, second, strict=True))
