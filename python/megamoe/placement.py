"""Which logical expert each physical slot holds: mapping ids by it, and finding a better one.

A placement is a sequence with the logical expert of every physical slot, on all ranks.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from megamoe import _native
from megamoe._runtime.checks import check_dense, check_range, check_tensor
from megamoe._runtime.devices import backend_for, require_supported
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.operands import Operands
from megamoe._runtime.tracing import is_watched

Placement = Sequence[int] | torch.Tensor

# Of a rank's mean load. Moving an expert costs more than a smaller gain is worth.
_LEAST_GAIN = 0.005


def check_placement(placement: Placement, num_physical: int | None = None) -> list[int]:
    experts = placement.tolist() if isinstance(placement, (torch.Tensor, np.ndarray)) else placement
    if not isinstance(experts, Sequence):
        raise TypeError(f"placement is a {type(experts).__name__}; pass a sequence with each slot's logical expert")
    if num_physical is not None and len(experts) != num_physical:
        raise ValueError(
            f"placement has {len(experts)} slots; give an expert for each of the {num_physical} on all ranks"
        )
    check_range("the length of placement", len(experts), 1, _native.MAX_EXPERTS)
    experts = [check_range(f"placement[{slot}]", expert, 0, len(experts) - 1) for slot, expert in enumerate(experts)]
    if missing := set(range(max(experts))) - set(experts):
        raise ValueError(f"placement has no slot for expert {min(missing)}; give every logical expert at least one")
    return experts


def replica_table(placement: Placement, device: torch.device | str | None = None) -> torch.Tensor:
    """For `map_experts`. Placements of the same experts give tables of one size, so one can be copied over another."""
    experts = check_placement(placement)
    replicas = Counter(experts)
    offsets = accumulate((replicas[expert] for expert in range(len(replicas))), initial=0)
    slots = sorted(range(len(experts)), key=experts.__getitem__)
    return torch.tensor([*offsets, *slots], dtype=torch.int32, device=device)  # csrc/core/replicas.h


def map_experts(topk_idx: torch.Tensor, table: torch.Tensor, num_logical_experts: int, rank: int = 0) -> torch.Tensor:
    """Logical ids [tokens, k] as int32 physical ones, in one launch that can be captured. Unused slots give -1.

    Token t takes replica (t + rank) modulo their number. `table` is from `replica_table`.
    """
    step = torch.ops.megamoe.map_experts if is_watched() else _map_experts
    physical: torch.Tensor = step(topk_idx, table, num_logical_experts, rank)
    return physical


@awaiting_collectives
def _map_experts(topk_idx: torch.Tensor, table: torch.Tensor, num_logical_experts: int, rank: int) -> torch.Tensor:
    tokens, topk = check_tensor("topk_idx", topk_idx, (torch.int64, torch.int32), ("tokens", "k")).shape
    device = topk_idx.device
    require_supported("the device of topk_idx", device)
    check_range("k of topk_idx", topk, 1, _native.MAX_TOPK)
    check_range("the number of tokens in topk_idx", tokens, 0, _native.MAX_ROWS // topk)
    check_dense("table", check_tensor("table", table, (torch.int32,), ("words",), device), alignment=4)
    num_logical_experts = check_range("num_logical_experts", num_logical_experts, 1, (len(table) - 1) // 2)
    rank = check_range("rank", rank, 0, _native.MAX_RANKS - 1)
    physical = torch.empty((tokens, topk), dtype=torch.int32, device=device)
    operands = Operands()
    backend_for(device).map_experts(
        logical=operands.routing(topk_idx, None, tokens),
        topk=topk,
        table=table.data_ptr(),
        num_logical=num_logical_experts,
        num_physical=len(table) - num_logical_experts - 1,
        rank=rank,
        physical=physical.data_ptr(),
    )
    return physical


@torch.library.custom_op("megamoe::map_experts", _map_experts, mutates_args=()).register_fake
def _(topk_idx: torch.Tensor, *arguments: object) -> torch.Tensor:
    return topk_idx.new_empty(topk_idx.shape, dtype=torch.int32)


def propose_placement(loads: Sequence[float] | torch.Tensor, placement: Placement, num_ranks: int) -> list[int]:
    """A placement that lowers the busiest rank's load, from the rows that each physical slot has received.

    It starts from `placement` and moves few experts, and returns it unchanged if it finds no gain. It is
    deterministic, so ranks with the same loads agree.
    """
    current = np.array(check_placement(placement))
    num_ranks = check_range("num_ranks", num_ranks, 1, len(current))
    if len(current) % num_ranks:
        raise ValueError(f"num_ranks is {num_ranks}; use a divisor of the placement's {len(current)} slots")
    received = torch.as_tensor(loads, dtype=torch.float64, device="cpu").numpy()
    if received.shape != current.shape or not (np.isfinite(received) & (received >= 0)).all():
        raise ValueError(f"loads is {received}; pass a finite count of at least 0 for each of the {len(current)} slots")

    demand = np.bincount(current, received).astype(np.float64)
    before = current.reshape(num_ranks, -1)
    after = before.copy()
    _reassign_replicas(after, demand)
    least_gain = _LEAST_GAIN * demand.sum() / num_ranks
    _swap_until_level(after, demand, least_gain)
    gain = _slot_loads(before, demand).sum(1).max() - _slot_loads(after, demand).sum(1).max()
    proposal: list[int] = (after if gain > least_gain else before).flatten().tolist()
    return proposal


def _slot_loads(slots: NDArray[np.int64], demand: NDArray[np.float64]) -> NDArray[np.float64]:
    shares: NDArray[np.float64] = demand / np.bincount(slots.flatten())
    return shares[slots]


def _count_replicas(demand: NDArray[np.float64], num_slots: int, num_ranks: int) -> NDArray[np.int64]:
    """Each spare slot goes to the expert with the most load a replica. A second one on a rank would gain nothing."""
    counts = np.ones(len(demand), dtype=np.int64)
    queue = [(False, -load, expert) for expert, load in enumerate(demand)]
    heapq.heapify(queue)
    for _ in range(num_slots - len(demand)):
        expert = queue[0][2]
        counts[expert] += 1
        heapq.heapreplace(queue, (bool(counts[expert] >= num_ranks), -demand[expert] / counts[expert], expert))
    return counts


def _reassign_replicas(slots: NDArray[np.int64], demand: NDArray[np.float64]) -> None:
    """Hands slots [ranks, local experts] from the experts that have too many to those that have too few."""
    wanted = _count_replicas(demand, slots.size, len(slots))
    surplus = np.bincount(slots.flatten()) - wanted
    shares = demand / wanted
    while (surplus < 0).any():
        expert = np.where(surplus < 0, shares, -1).argmax()
        places = zip(*np.nonzero(surplus[slots] > 0), strict=True)
        has_it, rank_loads = (slots == expert).any(1), shares[slots].sum(1)
        place = min(places, key=lambda place: (has_it[place[0]], rank_loads[place[0]]))
        surplus[slots[place]] -= 1
        surplus[expert] += 1
        slots[place] = expert


def _swap_until_level(slots: NDArray[np.int64], demand: NDArray[np.float64], least_gain: float) -> None:
    """Trades one of the busiest rank's experts for another rank's, as long as the busier of the two gains."""
    for _ in range(slots.size):
        loads = _slot_loads(slots, demand)
        rank_loads = loads.sum(1)
        busiest = rank_loads.argmax()
        shed = loads[busiest, :, None, None] - loads  # [own slot, other rank, its slot]
        gains = np.minimum(shed, (rank_loads[busiest] - rank_loads)[:, None] - shed)
        same = slots[busiest, :, None, None] == slots
        gains[same.any(2, keepdims=True) | same.any(0)] = 0  # Either rank would hold an expert twice.
        own, rank, slot = np.unravel_index(gains.argmax(), gains.shape)
        if gains[own, rank, slot] <= least_gain:
            return
        slots[busiest, own], slots[rank, slot] = slots[rank, slot], slots[busiest, own]
