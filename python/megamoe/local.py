"""Several ranks in one process, running at the same time on one device."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import torch

from megamoe import _native
from megamoe._runtime import waiting
from megamoe._runtime.devices import DeviceLike, resolve_num_sms
from megamoe.buffer import SymmBuffer
from megamoe.formats.table import DEFAULT_TOKENS
from megamoe.transports.config import DEFAULT_TIMEOUT_S, BufferConfig
from megamoe.transports.local import connect_all
from megamoe.transports.mapped import MappedTransport
from megamoe.transports.protocol import RankSetup
from megamoe.transports.relay import RelayTransport
from megamoe.transports.set_up import check_set_up

T = TypeVar("T")

CONNECTIONS_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"
MOST_CONNECTIONS = 32
_DEFAULT_CONNECTIONS = 8


class LocalRanks:
    """A buffer for each rank, with a thread each on the CPU, or a stream and a share of the SMs on a GPU.

    It is for tests and for trying a layer out. The arguments are those of `get_symm_buffer_for_mega_moe`.
    """

    def __init__(
        self,
        num_ranks: int,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        device: DeviceLike = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        num_sms: int | None = None,
        *,
        x_sf_format: str = "ue8m0",
        ring_rows: int | None = None,
        num_shared_experts: int = 1,
        token_dtype: torch.dtype = DEFAULT_TOKENS.dtype,
        ranks_per_node: int | None = None,
    ) -> None:
        config = BufferConfig(
            num_ranks,
            num_experts,
            num_max_tokens_per_rank,
            num_topk,
            hidden,
            intermediate_hidden,
            x_sf_format,
            ring_rows,
            num_shared_experts,
            token_dtype=token_dtype,
            ranks_per_node=ranks_per_node,
        )
        self.device = check_set_up(config, device, timeout_s)
        if config.spans_nodes and self.device.type == "cuda":
            raise ValueError(
                f"ranks_per_node is {ranks_per_node}, but NVSHMEM has one rank a process; use device='cpu'"
            )
        num_ranks, kind = config.num_ranks, RelayTransport if config.spans_nodes else MappedTransport
        workers = resolve_num_sms(num_sms, self.device, ranks_sharing=num_ranks)
        self._streams = _make_streams(num_ranks, self.device) if self.device.type == "cuda" else []
        waiting.release_collected(self.device)
        with torch.inference_mode(False):  # Their inputs are filled later, perhaps outside that mode.
            transports = connect_all(RankSetup(config, None, self.device, timeout_s, workers), kind)
            self.buffers = [SymmBuffer(config, rank, each, timeout_s, workers) for rank, each in enumerate(transports)]

    def run(self, step: Callable[[SymmBuffer], T]) -> list[T]:
        """Calls step(buffer) for every rank, waits for all of them, and returns their results.

        On a GPU a step must not wait for the device, as the first use of a PyTorch kernel does unless
        CUDA_MODULE_LOADING is EAGER: the ranks before it are waiting for those not yet launched.
        If a step raises, the calls that are waiting for it fail at once.
        """
        natives = [buffer.native() for buffer in self.buffers]
        results = (self._run_on_threads if self.device.type == "cpu" else self._run_on_streams)(step, natives)
        for buffer in self.buffers:
            buffer.check()
        return results

    def _run_on_threads(self, step: Callable[[SymmBuffer], T], natives: list[_native.Rank]) -> list[T]:
        with ThreadPoolExecutor(len(self.buffers)) as pool:
            try:
                steps = [pool.submit(step, buffer) for buffer in self.buffers]
                ended, _ = wait(steps, return_when=FIRST_EXCEPTION)
                return [future.result() for future in steps if future in ended]
            except BaseException:
                with waiting.cancelling(natives):
                    pool.shutdown()
                raise

    def _run_on_streams(self, step: Callable[[SymmBuffer], T], natives: list[_native.Rank]) -> list[T]:
        torch.cuda.synchronize(self.device)
        for stream, buffer in zip(self._streams, self.buffers, strict=True):
            with torch.cuda.stream(stream):
                _reserve_memory(buffer)
        results = []
        try:
            for stream, buffer in zip(self._streams, self.buffers, strict=True):
                with torch.cuda.stream(stream):
                    results.append(step(buffer))
        except BaseException:
            with waiting.cancelling(natives):
                torch.cuda.synchronize(self.device)
            raise
        return results

    def destroy(self) -> None:
        for buffer in self.buffers:
            buffer.destroy()

    def __enter__(self) -> "LocalRanks":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for buffer in self.buffers:
            buffer.__exit__(kind, *details)


_streams: dict[torch.device, list[torch.cuda.Stream]] = {}


def _make_streams(num_ranks: int, device: torch.device) -> list[torch.cuda.Stream]:
    # Streams that share a hardware queue can hold one rank's kernel behind another's.
    connections = int(os.environ.get(CONNECTIONS_VARIABLE, _DEFAULT_CONNECTIONS))
    if num_ranks > connections // 2:
        raise ValueError(
            f"num_ranks is {num_ranks} but {CONNECTIONS_VARIABLE} is {connections}; set it to at least twice "
            f"the ranks ({MOST_CONNECTIONS} is its limit) before the first use of the GPU, or use processes"
        )
    # Reused, because PyTorch's allocator keeps what a stream has freed for that stream alone.
    streams = _streams.setdefault(device, [])
    streams.extend(torch.cuda.Stream(device) for _ in range(num_ranks - len(streams)))
    return streams[:num_ranks]


def _reserve_memory(buffer: SymmBuffer) -> None:
    """Leaves an unfused call's memory in the current stream's cache, since cudaMalloc may wait for the device."""
    if buffer.num_ranks > 1:
        row_bytes = (3 + buffer.token_dtype.itemsize) * buffer.hidden + 7 * buffer.intermediate_hidden
        sizes = [buffer.config.shape().max_rows() * row_bytes + (64 << 20), *[1 << 20] * 16]
        blocks = [torch.empty(size, dtype=torch.uint8, device=buffer.device) for size in sizes]
        blocks.clear()
