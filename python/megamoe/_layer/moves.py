"""Copies packed experts between the slots of all ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from megamoe._layer.collectives import carrier_of


class Move(NamedTuple):
    source_rank: int
    target_rank: int
    source: int  # local slots
    target: int


def plan_moves(old: Sequence[int], new: Sequence[int], num_local: int) -> list[Move]:
    """A source for each slot that changes: on the same rank if there is one, else on the rank that sends least."""
    holders = defaultdict(list)
    for slot, expert in enumerate(old):
        holders[expert].append(divmod(slot, num_local))
    sent: Counter[int] = Counter()
    moves = []
    for slot, expert in enumerate(new):
        if expert != old[slot]:
            rank, target = divmod(slot, num_local)
            source_rank, source = min(holders[expert], key=lambda place: (place[0] != rank, sent[place[0]]))
            sent[source_rank] += source_rank != rank
            moves.append(Move(source_rank, rank, source, target))
    return sorted(moves)


def fetch_slices(
    tensor: torch.Tensor, moves: Sequence[Move], group: dist.ProcessGroup | None
) -> dict[int, torch.Tensor]:
    """Copies of what each of this rank's changing slots is to hold. Every rank must call, with the same moves."""
    rank, num_ranks = (0, 1) if group is None else (group.rank(), group.size())
    outgoing = [move for move in moves if move.source_rank == rank]
    incoming = [move for move in moves if move.target_rank == rank]
    slices = tensor[torch.tensor([move.source for move in outgoing], dtype=torch.int64, device=tensor.device)]
    if group is not None:
        sent = slices.to(carrier_of(group, tensor.device))
        slices = sent.new_empty((len(incoming), *tensor.shape[1:]))
        sources, targets = (
            Counter(move.source_rank for move in incoming),
            Counter(move.target_rank for move in outgoing),
        )
        sizes_in, sizes_out = ([counts[peer] for peer in range(num_ranks)] for counts in (sources, targets))
        dist.all_to_all_single(slices, sent, sizes_in, sizes_out, group)
    return {move.target: part for move, part in zip(incoming, slices, strict=True)}


class Proposal(NamedTuple):
    """What one rank means to move."""

    tag: int
    ordinal: int
    num_layers: int
    sizes: list[tuple[tuple[int, ...], torch.dtype] | None]
    old: list[int]
    new: list[int]


def require_agreement(proposals: list[Proposal]) -> None:
    """Every rank compares each with rank 0's, so all raise alike."""
    first = proposals[0]
    for peer, theirs in enumerate(proposals):
        is_other_layer = theirs.num_layers == first.num_layers and theirs.ordinal != first.ordinal
        for what, differs in (
            ("the layer", theirs.tag != first.tag or is_other_layer),
            ("the layer's encoding or biases", theirs.sizes != first.sizes),
            ("the layer's current placement", theirs.old != first.old),
            ("placement", theirs.new != first.new),
        ):
            if differs:
                raise ValueError(f"{what} differs between rank 0 and rank {peer}; use the same on every rank")
