"""What a buffer asks of its transport, and what a transport asks of the layer that it runs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from megamoe import _native
from megamoe._runtime.checks import Inputs, Tokens
from megamoe._runtime.operands import Operands
from megamoe.formats.token_type import TokenType
from megamoe.transports.config import BufferConfig
from megamoe.transports.workspace import InputViews, Workspace


class RankSetup(NamedTuple):
    """The argument of each transport's `connect`, which every rank of the group calls together."""

    config: BufferConfig
    group: dist.ProcessGroup | None
    device: torch.device
    timeout_s: float
    num_sms: int

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()


class SharedRows(NamedTuple):
    """The shared expert's results, which each token's sum takes last."""

    rows: torch.Tensor | None = None  # BF16 [tokens, H]
    gates: torch.Tensor | None = None  # floating, one for each token

    def addresses(self, operands: Operands) -> tuple[int, int]:
        rows, gates = self
        return 0 if rows is None else operands.address(rows), 0 if gates is None else operands.words(
            gates, torch.float32
        )


class Experts(Protocol):
    """One layer's computation, fused or unfused. Its arguments have been checked."""

    @property
    def token_type(self) -> TokenType:
        """The one that the routed experts take."""

    @property
    def has_shared_tiles(self) -> bool:
        """Whether a shared expert runs in the routed experts' launch."""

    def run(
        self, on: Workspace, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor, with_shared: bool
    ) -> None:
        """Runs the first len(y) tokens on the workspace's ranks. Each slot's result stays there until the next call."""

    def run_shared(self, x: Tokens, num_sms: int) -> SharedRows:
        """The shared expert alone, if there is one."""


class BackwardBatch(NamedTuple):
    x: torch.Tensor
    y_gradient: torch.Tensor
    topk_idx: torch.Tensor
    topk_weights: torch.Tensor

    def rows(self, first: int, count: int) -> "BackwardBatch":
        return BackwardBatch(*(part[first : first + count] for part in self))


class TokenGradients(NamedTuple):
    x: torch.Tensor  # BF16
    topk_weights: torch.Tensor  # FP32

    @staticmethod
    def join(parts: Sequence["TokenGradients"]) -> "TokenGradients":
        return parts[0] if len(parts) == 1 else TokenGradients(*map(torch.cat, zip(*parts, strict=True)))


class ExpertsBackward(Protocol):
    """The routed experts' backward pass, which keeps their weights' gradients."""

    def run(
        self, on: Workspace, batch: BackwardBatch, identity: _native.IdentitySource, is_whole: bool
    ) -> TokenGradients:
        """Runs a chunk on the workspace's ranks. Unless it `is_whole`, those gradients add up over several."""


class Transport(Protocol):
    """One rank's memory, and its way to the other ranks."""

    maps_peers: bool  # whether that spans all ranks, so that a dispatch or a combine can run on it alone
    num_bytes: int

    @property
    def workspace(self) -> Workspace: ...

    def input_views(self) -> InputViews: ...

    def run_layer(self, experts: Experts, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor) -> None:
        """One call, on the first len(y) tokens."""

    def run_backward(
        self, experts: ExpertsBackward, batch: BackwardBatch, identity: _native.IdentitySource
    ) -> TokenGradients:
        """The backward pass of one call. It runs at least one chunk."""

    def check(self) -> None:
        """Raises if an exchange outside the workspace is known to have failed."""

    def close(self) -> None:
        """Once the device has finished this rank's calls."""
