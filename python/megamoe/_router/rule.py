"""How a router picks and weighs experts, given the logits. csrc/router/selection.h carries it out."""

from numbers import Real
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime.checks import check_choice, check_range

_KINDS = {
    "softmax": _native.Scoring.SOFTMAX,
    "sigmoid": _native.Scoring.SIGMOID,
    "sqrtsoftplus": _native.Scoring.SQRTSOFTPLUS,
}
SCORINGS = tuple(_KINDS)
_MOST_SCALE = 1e30


class Rule(NamedTuple):
    """Its fields are keywords of `route`."""

    topk: int
    scoring: str = "softmax"
    num_groups: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0

    def checked(self, num_experts: int) -> "Rule":
        """The same, in Python's own types."""
        check_choice("scoring", self.scoring, SCORINGS)
        num_groups = check_range("num_groups", self.num_groups, 1, max(num_experts // 2, 1))
        if num_experts % num_groups:
            raise ValueError(f"num_groups is {num_groups}; use a divisor of the gate's {num_experts} experts")
        topk_groups = check_range("topk_groups", self.topk_groups, 1, num_groups)
        topk = check_range("topk", self.topk, 1, min(_native.MAX_TOPK, num_experts))
        if topk > (offered := num_experts // num_groups * topk_groups):
            raise ValueError(
                f"topk is {topk}, but topk_groups={topk_groups} of {num_groups} groups hold {offered} experts; "
                "raise topk_groups"
            )
        if self.renormalize not in (True, False):
            raise ValueError(f"renormalize is {self.renormalize!r}; use True or False")
        if not (isinstance(self.scale, Real) and abs(self.scale) <= _MOST_SCALE):
            raise ValueError(f"scale is {self.scale!r}; use a number from {-_MOST_SCALE:g} to {_MOST_SCALE:g}")
        return Rule(topk, self.scoring, num_groups, topk_groups, bool(self.renormalize), float(self.scale))

    def can_read(self, gate: torch.Tensor, hidden: int) -> bool:
        """Whether `route` takes this rule with that gate, and needs no copy of it."""
        if gate.dtype not in (torch.bfloat16, torch.float32) or gate.shape[1:] != (hidden,):
            return False
        try:
            self.checked(len(gate))
        except ValueError:
            return False
        return True

    def native(self) -> _native.RouterRule:
        return _native.RouterRule(_KINDS[self.scoring], self.topk, *self[2:])


def scores_of(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    if scoring == "softmax":
        return logits.softmax(1)
    if scoring == "sigmoid":
        return logits.sigmoid()
    softplus = torch.nn.functional.softplus(logits)
    # The root's slope at zero is infinite, and would turn a gradient of zero into NaN.
    return torch.where(softplus == 0, 0, torch.where(softplus == 0, 1, softplus).sqrt())
