"""What the transports share whose ranks address each other's memory: the kernels do all the moving."""

import secrets
from collections.abc import Callable

import torch

from megamoe import _native
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import backend_for, synchronize
from megamoe._runtime.groups import gather, on_every_rank
from megamoe.transports.config import BufferConfig
from megamoe.transports.protocol import BackwardBatch, Experts, ExpertsBackward, RankSetup, TokenGradients
from megamoe.transports.workspace import InputViews, SymmetricMemory, Workspace

_ONE_NODE = "put the group's ranks on one node, on GPUs with peer access, or use transport='collective'"


class MappedTransport:
    maps_peers, workspace_type = True, Workspace

    def __init__(
        self, config: BufferConfig, rank: int, memory: SymmetricMemory, timeout_s: float, num_sms: int
    ) -> None:
        for peer in config.node_of(rank):
            if not memory.addresses[peer]:
                raise RuntimeError(f"rank {rank} cannot map the memory of rank {peer}; {_ONE_NODE}")
        self.workspace = self.workspace_type(config, rank, memory, timeout_s, num_sms)
        self.num_bytes = self.workspace.num_bytes

    def input_views(self) -> InputViews:
        config = self.workspace.config
        return InputViews.of(config, self.workspace.symmetric, config.token_type)

    def run_layer(self, experts: Experts, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor) -> None:
        experts.run(self.workspace, inputs, identity, y, True)

    def run_backward(
        self, experts: ExpertsBackward, batch: BackwardBatch, identity: _native.IdentitySource
    ) -> TokenGradients:
        """No rank knows the others' batches, so several ranks run as many chunks as a full buffer would need."""
        config = self.workspace.config
        most_tokens = max(len(batch.x), 1) if config.num_ranks == 1 else config.num_max_tokens_per_rank
        size = config.backward_tokens(most_tokens)
        chunks = [batch.rows(first, size) for first in range(0, most_tokens, size)]
        return TokenGradients.join(
            [experts.run(self._workspace_for(chunk, size), chunk, identity, len(chunks) == 1) for chunk in chunks]
        )

    def _workspace_for(self, chunk: BackwardBatch, most_tokens: int) -> Workspace:
        return self.workspace.narrowed(max_tokens=most_tokens)

    def check(self) -> None:
        """Every exchange is a kernel's, whose failure the workspace reports."""

    def close(self) -> None:
        self.workspace.close()


class Handshake:
    """Proves that a rank's calls can write and read the memory of each peer on its node. No step waits for a peer."""

    def __init__(self, workspace: Workspace) -> None:
        self.rank, self.native, self.node = workspace.rank, workspace.native(), workspace.config.node_of(workspace.rank)
        first = workspace.config.layout().nonces
        self.received = workspace.symmetric[first : first + 8 * workspace.config.num_ranks].view(torch.int64)

    def send(self) -> int:
        """Leaves a random nonce, plus the peer's rank, with each peer, and returns the nonce."""
        nonce = secrets.randbits(62)
        echoes = torch.zeros_like(self.received)
        backend_for(echoes.device).handshake(self.native, nonce, echoes.data_ptr())
        for peer, echo in enumerate(echoes.tolist()):
            if echo != nonce + peer:
                raise RuntimeError(f"rank {self.rank} cannot read the memory of rank {peer}; {_ONE_NODE}")
        return nonce

    def verify(self, nonces: list[int]) -> None:
        """Once every rank has sent its own."""
        for peer, received in enumerate(self.received.tolist()):
            if peer in self.node and received != nonces[peer] + self.rank:
                raise RuntimeError(f"what rank {peer} writes for rank {self.rank} does not arrive; {_ONE_NODE}")
        self.received.zero_()
        synchronize(self.received.device)


def connect(setup: RankSetup, memory: SymmetricMemory) -> MappedTransport:
    return introduce(setup, lambda: MappedTransport(setup.config, setup.rank, memory, setup.timeout_s, setup.num_sms))


def introduce(setup: RankSetup, make: Callable[[], MappedTransport]) -> MappedTransport:
    group, device = setup.group, setup.device
    transport = on_every_rank(group, make, device)
    handshake = Handshake(transport.workspace)
    nonces = gather(group, on_every_rank(group, handshake.send, device), device)
    on_every_rank(group, lambda: handshake.verify(nonces), device)
    return transport
