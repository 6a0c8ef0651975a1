"""A small layer across the ranks, checked bit for bit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import megamoe
from megamoe import testing

_HIDDEN, _INTERMEDIATE, _LOCAL_EXPERTS, _TOPK = 256, 128, 2, 2
_CAPACITY = 200  # More than the collective transport sends in fixed shapes.
_REPORT_IT = "run `megamoe soak` to see whether it repeats, check the GPU with `nvidia-smi -q -d ECC`, and report it"
_FIXES = {
    "fused equals unfused": _REPORT_IT,
    "the ranks together equal one alone": (
        "data changes between ranks: give all the same back end, try --transport collective, "
        "and check the links with `nvidia-smi nvlink -e`"
    ),
    "close to the float64 reference": f"reinstall megamoe; if it stays, {_REPORT_IT}",
}


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str | None = None
    fix: str | None = None

    @staticmethod
    def of_error(name: str, error: object) -> "Finding":
        """megamoe's errors end with their remedy."""
        problem, separator, fix = str(error).partition("; ")
        other = "try another --transport, and run with NCCL_DEBUG=INFO or NVSHMEM_DEBUG=INFO"
        return Finding(name, problem, fix if separator else other)


def make_buffer(group: dist.ProcessGroup | None, device: torch.device, **options: Any) -> megamoe.SymmBuffer:
    sizes = _LOCAL_EXPERTS * (group.size() if group else 1), _CAPACITY, _TOPK, _HIDDEN, _INTERMEDIATE
    return megamoe.get_symm_buffer_for_mega_moe(group, *sizes, device, **options)


def time_decoding(group: dist.ProcessGroup | None, device: torch.device, **options: Any) -> float:
    """Microseconds of a call on this rank. On a GPU it has V4-Pro's traffic at 128 tokens, and little arithmetic."""
    tokens, topk, hidden = (128, 6, 7168) if device.type == "cuda" else (4, _TOPK, _HIDDEN)
    num_experts, generator = topk * (group.size() if group else 1), torch.Generator(device)
    generator.manual_seed(group.rank() if group else 0)
    weights = megamoe.transform_weights_for_mega_moe(*testing.random_experts(topk, hidden, _INTERMEDIATE, generator))
    inputs = testing.random_inputs(tokens, hidden, num_experts, topk, generator)
    sizes = num_experts, tokens, topk, hidden, _INTERMEDIATE
    with megamoe.get_symm_buffer_for_mega_moe(group, *sizes, device, **options) as buffer:
        microseconds = testing.time_us(lambda: megamoe.moe(*inputs, *weights, buffer), device)
        buffer.check()
    return microseconds


def _problems(buffer: megamoe.SymmBuffer) -> Iterator[tuple[str | None, ...]]:
    """For a small and a large batch, one for each of _FIXES. Every rank makes the same layer, and its own tokens."""
    device, sizes = buffer.device, (buffer.num_experts, _HIDDEN, _INTERMEDIATE)
    on_cpu = torch.Generator().manual_seed(0)  # Different GPUs would draw different numbers.
    stored = [*testing.random_experts(*sizes, on_cpu), *testing.random_experts(1, *sizes[1:], on_cpu, "block_fp8")]
    w1, w2, shared_w1, shared_w2 = ((codes.to(device), scales.to(device)) for codes, scales in stored)
    whole = megamoe.transform_weights_for_mega_moe(w1, w2)
    share = slice(buffer.rank * _LOCAL_EXPERTS, (buffer.rank + 1) * _LOCAL_EXPERTS)
    l1, l2 = ((blocks[share], scales[share]) for blocks, scales in whole)
    shared_l1, shared_l2 = megamoe.transform_weights_for_mega_moe(shared_w1, shared_w2)
    shared: dict[str, Any] = {"shared_l1_weights": shared_l1, "shared_l2_weights": shared_l2}

    generator = torch.Generator(device).manual_seed(buffer.rank)
    with megamoe.get_symm_buffer_for_mega_moe(None, sizes[0], _CAPACITY, _TOPK, *sizes[1:], device) as alone:
        for tokens in (16 + buffer.rank, _CAPACITY - buffer.rank):
            inputs = testing.random_inputs(tokens, _HIDDEN, buffer.num_experts, _TOPK, generator, masked_ratio=0.1)
            fused, unfused = (run(*inputs, l1, l2, buffer, **shared) for run in (megamoe.moe, megamoe.unfused.moe))
            buffer.check()
            expected = megamoe.reference.moe(
                *inputs, w1, w2, shared_l1_weights=shared_w1, shared_l2_weights=shared_w2, rounded=True
            )
            error, limit = testing.relative_error(fused, expected), testing.ROUNDED_REFERENCE_LIMIT
            yield (
                testing.describe_mismatch(fused, unfused),
                testing.describe_mismatch(fused, megamoe.moe(*inputs, *whole, alone, **shared)),
                None if error <= limit else f"the error is {error:.1e}, and the limit {limit:.0e}",
            )


def run(buffer: megamoe.SymmBuffer) -> list[Finding]:
    """This rank's findings. Every rank must call."""
    by_check = zip(*_problems(buffer), strict=True)
    firsts = (next(filter(None, problems), None) for problems in by_check)
    return [
        Finding(name, problem, problem and fix) for (name, fix), problem in zip(_FIXES.items(), firsts, strict=True)
    ]
