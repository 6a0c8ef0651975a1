"""Data parallelism averages each gradient over its ranks. The experts are kept from it, so this does so for them."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from megamoe._layer import rescaling
from megamoe._runtime import groups


class Averaging:
    """An expert's gradient is already a sum over the tokens of all the buffer's ranks."""

    def __init__(self) -> None:
        self.num_ranks = 1
        self.replicas: dist.ProcessGroup | None = None  # the ranks that hold the same experts, if others do
        self._hooks: list[RemovableHandle] = []

    def watch(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for parameter in parameters:
            is_learning = parameter.requires_grad  # A frozen one takes no hook, and may be thawed later.
            self._hooks += [parameter.requires_grad_().register_hook(self._average), rescaling.watch(parameter)]
            parameter.requires_grad_(is_learning)

    def _average(self, gradient: torch.Tensor) -> torch.Tensor:
        share = gradient / self.num_ranks
        if self.replicas is not None:
            dist.all_reduce(share, group=self.replicas)
        return share

    def __deepcopy__(self, memo: object) -> None:
        """A copy of a parameter has no hooks."""


def find_replicas(
    experts: dist.ProcessGroup, data: dist.ProcessGroup, device: torch.device
) -> dist.ProcessGroup | None:
    """The ranks of `data` that have this one's place among `experts`. Every rank of `data` must call."""
    ranks, own = dist.get_process_group_ranks(data), dist.get_process_group_ranks(experts)
    if not set(own) <= set(ranks):
        raise ValueError(f"the experts are on ranks {own}, but data parallelism has only {ranks}; give it all of them")
    if len(own) == len(ranks):
        return None
    places = groups.gather(data, experts.rank(), device)
    same = [rank for rank, place in zip(ranks, places, strict=True) if place == experts.rank()]
    replicas: dist.ProcessGroup = dist.new_group(same, use_local_synchronization=True)
    return replicas
