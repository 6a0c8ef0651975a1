"""One rank's part in a round: calls made back to back, and checked together afterwards."""

import random
import time
from typing import NamedTuple

import numpy
import torch

import megamoe
from megamoe import testing
from megamoe.soak.pool import CLAMP, ROUTINGS, Pool

CALLS_PER_ROUND = 50
_MOST_DEVICE_DELAY_CYCLES = 400_000
_MOST_HOST_DELAY_S = 1e-3


class Call(NamedTuple):
    number: int
    is_fused: bool
    routing: str
    rows: slice  # of the pool
    output_rows: slice
    is_quantized: bool
    device_delay_cycles: int
    host_delay_s: float


class Soaker:
    def __init__(self, pool: Pool, buffer: megamoe.SymmBuffer, seed: int) -> None:
        self.pool, self.buffer, self.seed = pool, buffer, seed
        self.weights = pool.weights_of(buffer)
        self.outputs = pool.expected.new_empty((CALLS_PER_ROUND * buffer.num_max_tokens_per_rank, buffer.hidden))
        self.calls: list[Call] = []
        testing.wrap_call_numbers_after(buffer, CALLS_PER_ROUND // 2)
        self._delay(1, 0.0)  # Loads that kernel now, while no peer is waiting.

    def prepare(self, numbers: range) -> None:
        """What all ranks must agree on comes from one generator, and the rest from this rank's own."""
        shared, own = (random.Random(f"{self.seed} {numbers.start} {name}") for name in ("all", self.buffer.rank))
        capacity, filled = self.buffer.num_max_tokens_per_rank, 0
        self.calls = []
        for number in numbers:
            is_fused, routing = shared.random() < 0.9, 0 if shared.random() < 0.4 else shared.randrange(len(ROUTINGS))
            typical = round((capacity + 1) ** shared.random()) - 1
            tokens = own.choices((typical, own.randint(0, typical), 0, capacity), (10, 7, 2, 1))[0]
            first = routing * self.pool.rows_per_routing + own.randint(0, self.pool.rows_per_routing - tokens)
            self.calls.append(
                Call(
                    number,
                    is_fused,
                    ROUTINGS[routing],
                    rows=slice(first, first + tokens),
                    output_rows=slice(filled, filled + tokens),
                    is_quantized=own.random() < 0.3,
                    device_delay_cycles=own.randrange(_MOST_DEVICE_DELAY_CYCLES) if own.random() < 0.05 else 0,
                    host_delay_s=own.uniform(0, _MOST_HOST_DELAY_S) if own.random() < 0.002 else 0.0,
                )
            )
            filled += tokens
        self.outputs[:filled] = torch.nan
        if own.random() < 0.2:
            testing.dirty_buffer(self.buffer)

    def make_calls(self) -> None:
        x, topk_idx, topk_weights = self.pool.inputs
        for call in self.calls:
            self._delay(call.device_delay_cycles, call.host_delay_s)
            rows = call.rows
            (megamoe.moe if call.is_fused else megamoe.unfused.moe)(
                self.pool.quantized(rows) if call.is_quantized else x[rows],
                topk_idx[rows],
                topk_weights[rows],
                *self.weights,
                self.buffer,
                activation_clamp=CLAMP,
                out=self.outputs[call.output_rows],
            )

    def find_mismatch(self) -> str | None:
        rows = numpy.concatenate([numpy.arange(call.rows.start, call.rows.stop) for call in self.calls])
        expected = self.pool.expected[torch.from_numpy(rows).to(self.buffer.device)]
        if torch.equal(self.outputs[: len(rows)].view(torch.int16), expected.view(torch.int16)):
            return None
        for call in self.calls:
            if mismatch := testing.describe_mismatch(self.outputs[call.output_rows], expected[call.output_rows]):
                path = "fused" if call.is_fused else "unfused"
                return f"on rank {self.buffer.rank}, call {call.number} ({path}, routing '{call.routing}'): {mismatch}"
        return f"on rank {self.buffer.rank}: the outputs changed while they were being compared"

    def _delay(self, device_cycles: int, host_s: float) -> None:
        if self.buffer.device.type == "cpu":
            host_s += device_cycles * 1e-8
        elif device_cycles:
            torch.cuda._sleep(device_cycles)
        if host_s:
            time.sleep(host_s)
