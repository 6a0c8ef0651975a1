"""The transport across nodes that sends from the device. docs/protocol.md describes it.

The kernels are those of one node. They take a mirror on their own node for each distant rank's memory, and a relay
beside them keeps the mirrors true: on a GPU with NVSHMEM, and on the CPU over a stand-in for it.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from megamoe import _native
from megamoe._runtime import groups, waiting
from megamoe._runtime.checks import Inputs
from megamoe._runtime.devices import count_sms
from megamoe.transports import mapped, nvshmem, symmetric
from megamoe.transports.config import BufferConfig
from megamoe.transports.protocol import BackwardBatch, Experts, RankSetup, Transport
from megamoe.transports.workspace import NO_IDENTITY, NO_ROUTING, NativeCall, SymmetricMemory, Workspace

# A smaller batch crosses in less time than the signals of its phases would take.
MOST_TOKENS_IN_ONE_PHASE = 256


class Carriage(NamedTuple):
    """What the relay is given to move rows with. Every rank must have the same."""

    num_teams: int
    most_put_bytes: int


# A network card reads whole rows itself. To a PE that is mapped, NVSHMEM's put is a copy by the warp that calls it.
OVER_A_NETWORK = Carriage(num_teams=_native.RELAY_TEAMS_PER_SM, most_put_bytes=1 << 20)
BY_COPYING = Carriage(num_teams=_native.MAX_RELAY_TEAMS, most_put_bytes=8192)
ON_THREADS = Carriage(num_teams=3, most_put_bytes=4096)


def connect(setup: RankSetup) -> Transport:
    config, group, device = setup[:3]
    num_bytes = config.relay_layout().num_bytes
    if device.type == "cpu":
        memory = symmetric.allocate(group, num_bytes, device)
    else:
        groups.on_every_rank(group, nvshmem.relay_library, device)  # Before NVSHMEM is started in vain.
        memory = nvshmem.allocate(group, num_bytes, device, with_relay=True)
    return mapped.introduce(setup, lambda: RelayTransport(config, setup.rank, memory, setup.timeout_s, setup.num_sms))


class _Batch(NamedTuple):
    token_bytes: int
    has_shared: bool = False
    identity: _native.IdentitySource = NO_IDENTITY


class RelayedWorkspace(Workspace):
    def __init__(
        self, config: BufferConfig, rank: int, memory: SymmetricMemory, timeout_s: float, num_sms: int
    ) -> None:
        self.layout, self.batch, device = config.relay_layout(), _Batch(0), memory.local.device
        self._carriage = ON_THREADS if device.type == "cpu" else BY_COPYING if memory.all_map_all else OVER_A_NETWORK
        self.relay_sms = math.ceil(self._carriage.num_teams / _native.RELAY_TEAMS_PER_SM)
        # On the CPU, the stand-in finds a partner by its address.
        names = memory.pes or memory.addresses
        self._partners = [names[self.layout.partner(rank, hop)] for hop in range(self.layout.num_nodes)]
        addresses = [self.layout.address_for(rank, peer, memory.addresses) for peer in range(config.num_ranks)]
        if device.type == "cuda":
            num_sms = min(num_sms, count_sms(device) - self.relay_sms)
            # PyTorch deals out the same streams again, so one of them may be the caller's.
            self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        own = memory.local[: config.layout().symmetric_bytes]
        super().__init__(config, rank, SymmetricMemory(own, addresses, memory), timeout_s, num_sms)
        self.num_bytes += len(memory.local) - len(own)
        self._words = memory.local.view(torch.int64)

    def run(self, call: NativeCall, routing: _native.Routing = NO_ROUTING) -> None:
        relay = _native.RelayCall(
            rank=self.native(),
            layout=self.layout,
            partners=self._partners,
            num_teams=self._carriage.num_teams,
            most_put_bytes=self._carriage.most_put_bytes,
            routing=routing,
            token_bytes=self.batch.token_bytes,
            in_phases=routing.num_tokens > MOST_TOKENS_IN_ONE_PHASE,
            has_shared=self.batch.has_shared,
            identity_source=self.batch.identity,
        )
        if self.device.type == "cpu":
            return waiting.interruptibly(lambda: self._run_on_threads(relay, call))
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            beside = self._streams[self._streams[0] == stream]
            beside.wait_stream(stream)
            super().run(call)  # First, so that no relay is left waiting if this raises.
            nvshmem.launch_relay(relay, beside)
            stream.wait_stream(beside)

    def _run_on_threads(self, relay: _native.RelayCall, call: NativeCall) -> None:
        with ThreadPoolExecutor(1, "megamoe relay") as pool:
            relaying = pool.submit(relay.run_on_cpu)
            try:
                super().run(call)
            except BaseException:
                relay.abandon_on_cpu()
                raise
            relaying.result()

    def count_bytes_sent(self) -> int:
        return int(self._words[[offset // self._words.itemsize for offset in self.layout.byte_counts]].sum())

    def close(self) -> None:
        super().close()
        del self._words


class RelayTransport(mapped.MappedTransport):
    maps_peers = False  # The relay knows which results to send only if a combine follows its own dispatch.
    workspace_type = RelayedWorkspace
    workspace: RelayedWorkspace

    def run_layer(self, experts: Experts, inputs: Inputs, identity: _native.IdentitySource, y: torch.Tensor) -> None:
        token_bytes = experts.token_type.k_blocks_in(self.workspace.config.hidden) * _native.LINE_BYTES
        self.workspace.batch = _Batch(token_bytes, experts.has_shared_tiles, identity)
        super().run_layer(experts, inputs, identity, y)

    def _workspace_for(self, chunk: BackwardBatch, most_tokens: int) -> Workspace:
        self.workspace.batch = _Batch(chunk.x.shape[1] * chunk.x.itemsize)
        return super()._workspace_for(chunk, most_tokens)
