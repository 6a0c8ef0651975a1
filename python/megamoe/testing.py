"""Random layers, comparisons and timing, for the harness, the tests and the benchmarks."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import Pair, Tokens, Weights, parts_of
from megamoe.buffer import SymmBuffer
from megamoe.formats.block_fp8 import BlockFp8
from megamoe.formats.mxfp4 import Mxfp4
from megamoe.formats.table import DEFAULT_ENCODING, encoding_named, tokens_for

# Against the float64 reference. Rounding the activations costs about 3e-2, and the tokens too about 4.6e-2.
REFERENCE_LIMIT = 6e-2
BF16_REFERENCE_LIMIT = 8e-3  # The same, if every expert takes BF16 tokens.
# Against the reference with `rounded=True`. What is left: a sum's last bits tip a few activations to the next code.
ROUNDED_REFERENCE_LIMIT = 1e-2

_FLUSH_BYTES = 256 << 20


class Inputs(NamedTuple):
    x: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor


def random_mxfp4(experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
    """Weights that map unit noise to outputs of a few units, so that a clamp at 10 sometimes acts."""
    return Mxfp4().random(experts, rows, k, generator)


def random_block_fp8(experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
    """Like `random_mxfp4`. The scales span a factor of four, and are no powers of two."""
    return BlockFp8().random(experts, rows, k, generator)


def random_experts(
    experts: int,
    hidden: int,
    intermediate: int,
    generator: torch.Generator,
    encoding: str = DEFAULT_ENCODING,
    gated: bool = True,
) -> tuple[Weights, Weights]:
    make = encoding_named(encoding).random
    rows = (2 if gated else 1) * intermediate
    return make(experts, rows, hidden, generator), make(experts, hidden, intermediate, generator)


def reference_limit(*encodings: str) -> float:
    """For a layer whose experts have these."""
    takes_fp8 = any(tokens_for(encoding_named(name).first_packing).has_scales for name in encodings)
    return REFERENCE_LIMIT if takes_fp8 else BF16_REFERENCE_LIMIT


def random_inputs(
    tokens: int, hidden: int, num_experts: int, topk: int, generator: torch.Generator, masked_ratio: float = 0.0
) -> Inputs:
    """Unit noise, uniformly routed, with `masked_ratio` of the slots set to -1."""
    device = generator.device
    x = torch.randn(tokens, hidden, device=device, generator=generator).bfloat16()
    scores, ids = torch.randn(tokens, num_experts, device=device, generator=generator).topk(topk)
    masked = torch.rand(tokens, topk, device=device, generator=generator) < masked_ratio
    return Inputs(x, ids.masked_fill(masked, -1), scores.softmax(1))


def fill_buffer(buffer: SymmBuffer, x: Tokens, topk_idx: torch.Tensor, topk_weights: torch.Tensor) -> None:
    """Copies tokens, in the buffer's type, and their routing to where `fp8_fp4_mega_moe` reads them."""
    targets = [each for each in (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights) if each is not None]
    for target, source in zip(targets, (*parts_of(x), topk_idx, topk_weights), strict=True):
        target[: len(source)].copy_(source)


def dirty_buffer(buffer: SymmBuffer) -> None:
    """Between calls, sets every byte that is not a flag or a counter to 0xFF: NaN in each format, and -1."""
    workspace = buffer.workspace
    layout = workspace.config.layout()
    if buffer.buffer is not workspace.symmetric:
        buffer.buffer.fill_(0xFF)
    workspace.symmetric[layout.symmetric_data :] = 0xFF
    workspace.scratch[layout.scratch_data :] = 0xFF


def wrap_call_numbers_after(buffer: SymmBuffer, num_calls: int) -> None:
    """Before the first call, on every rank: starts the count of calls this far below its limit."""
    first = buffer.workspace.config.layout().calls_ended
    buffer.scratch[first : first + 4].view(torch.int32).fill_(_native.CALL_NUMBERS - 1 - num_calls)


def describe_mismatch(got: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Where two tensors' bits differ, or None if they do not. Unlike torch.equal, it tells 0 from -0."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return f"{got.dtype} {list(got.shape)} against {expected.dtype} {list(expected.shape)}"
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.element_size()]
    differs = got.view(bits) != expected.view(bits)
    if not differs.any():
        return None
    first = torch.unravel_index(differs.flatten().to(torch.uint8).argmax(), got.shape)
    return (
        f"{int(differs.sum())} of {got.numel()} values differ, first at {[int(index) for index in first]}: "
        f"{got[first].item()} against {expected[first].item()}"
    )


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm. NaN anywhere gives NaN, so compare with `error <= limit`."""
    difference, size = (got.double() - expected.double()).norm(), expected.double().norm()
    return 0.0 if difference == 0 else float(difference / size)


def time_us(call: Callable[[], object], device: torch.device, repeats: int = 20, warm_ups: int = 3) -> float:
    """The median time of a call. On a GPU it is device time, with a cold L2 and every launch already queued."""
    return statistics.median(times_us(call, device, repeats, warm_ups))


def times_us(call: Callable[[], object], device: torch.device, repeats: int, warm_ups: int) -> list[float]:
    """The times that `time_us` takes the median of."""
    for _ in range(warm_ups):
        call()
    if device.type == "cpu":
        times = []
        for _ in range(repeats):
            began = time.perf_counter()
            call()
            times.append(1e6 * (time.perf_counter() - began))
        return times

    flush = l2_flusher(device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    torch.cuda.synchronize(device)
    torch.cuda._sleep(60_000_000)  # cycles, in which the host runs ahead
    for start, stop in events:
        flush()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize(device)
    return [1e3 * start.elapsed_time(stop) for start, stop in events]


def l2_flusher(device: torch.device) -> Callable[[], object]:
    """A call that evicts everything from a GPU's L2. It reads, so it leaves nothing to be written back."""
    filler = torch.zeros(_FLUSH_BYTES // 4, device=device)
    filler.sum()
    return filler.sum
