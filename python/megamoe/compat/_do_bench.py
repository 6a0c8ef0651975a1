"""TileLang's timer."""

import statistics
from collections.abc import Callable

import torch

from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import resolve_device
from megamoe.compat._options import require, require_neutral
from megamoe.testing import times_us

_SAMPLES = 10
_MAX_CALLS = 1 << 20
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.mean,
    "median": statistics.median,
}


def do_bench(
    fn: Callable[[], object],
    *,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    backend: str = "event",
    return_mode: str = "mean",
    **options: object,
) -> float:
    """Milliseconds a call, from a cold L2. "cudagraph" times ten replays of a graph of `_n_repeat` calls.

    A count of 0 means a fixed default, never one that follows from a measured time: ranks must make the same calls.
    Without a GPU it is host time.
    """
    require_neutral("do_bench", options, quantiles=None, fast_flush=True)
    require("backend", backend, "event", "cudagraph")
    require("return_mode", return_mode, *_SUMMARIES)
    check_range("_n_warmup", _n_warmup, 0, _MAX_CALLS)
    check_range("_n_repeat", _n_repeat, 0, _MAX_CALLS)
    device, warm_ups, repeats = resolve_device(None), _n_warmup or 1, _n_repeat or _SAMPLES
    if backend == "event" or device.type == "cpu":
        return _SUMMARIES[return_mode](times_us(fn, device, repeats, warm_ups)) / 1e3

    for _ in range(warm_ups):
        fn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            fn()
    return _SUMMARIES[return_mode](times_us(graph.replay, device, _SAMPLES, warm_ups=1)) / repeats / 1e3
