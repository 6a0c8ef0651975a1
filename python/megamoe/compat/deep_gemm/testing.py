"""DeepGEMM's kernel timer and its measure of difference."""

import statistics
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from megamoe._runtime.checks import check_range
from megamoe._runtime.devices import resolve_device
from megamoe.testing import l2_flusher, times_us

_HEAD_START_CYCLES = 4_000_000  # in which every rank's host queues its call


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> float:
    """The squared distance over the sum of the squared norms."""
    size = x.double().square().sum() + y.double().square().sum()
    return 0.0 if size == 0 else float((x.double() - y.double()).square().sum() / size)


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """The mean seconds of the kernel that has each name in its own. Without a GPU, it is the host time of `fn`."""
    check_range("num_tests", num_tests, 1, 1 << 20)
    names = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    device = resolve_device(None)
    fn()
    if device.type == "cpu":
        with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
            seconds = [statistics.mean(times_us(fn, device, num_tests, warm_ups=0)) / 1e6] * len(names)
    else:
        flush = l2_flusher(device)
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            for _ in range(num_tests):
                if flush_l2:
                    flush()
                if barrier is not None:
                    torch.cuda._sleep(_HEAD_START_CYCLES)
                    barrier()
                fn()
            torch.cuda.synchronize()
        seconds = [_mean_seconds(profiler, name, with_multiple_kernels) for name in names]
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)
    return seconds[0] if isinstance(kernel_names, str) else tuple(seconds)


def _mean_seconds(profiler: profile, name: str, allow_several: bool) -> float:
    kernels = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    chosen = [kernel for kernel in kernels if name in kernel.name]
    matches = {kernel.name for kernel in chosen}
    if not matches or (len(matches) > 1 and not allow_several):
        ran = sorted({kernel.name[:80] for kernel in kernels})
        raise ValueError(f"kernel_names has {name!r}, which matches {len(matches)} kernels; pick one of {ran}")
    return float(statistics.mean(kernel.time_range.elapsed_us() for kernel in chosen)) / 1e6
