"""The transport for ranks in one process, whose memory is ordinary tensors."""

import torch

from megamoe.transports.mapped import Handshake, MappedTransport
from megamoe.transports.protocol import RankSetup, Transport
from megamoe.transports.workspace import SymmetricMemory


def connect_all(setup: RankSetup, kind: type[MappedTransport]) -> list[Transport]:
    """Every rank's, since there is no group."""
    config, _, device, timeout_s, num_sms = setup
    num_bytes = config.relay_layout().num_bytes if config.spans_nodes else config.layout().symmetric_bytes
    memories = allocate_in_process(config.num_ranks, num_bytes, device)
    transports: list[Transport] = [kind(config, rank, each, timeout_s, num_sms) for rank, each in enumerate(memories)]
    handshakes = [Handshake(transport.workspace) for transport in transports]
    nonces = [handshake.send() for handshake in handshakes]
    for handshake in handshakes:
        handshake.verify(nonces)
    return transports


def allocate_in_process(num_ranks: int, num_bytes: int, device: torch.device) -> list[SymmetricMemory]:
    copies = [torch.zeros(num_bytes, dtype=torch.uint8, device=device) for _ in range(num_ranks)]
    return [SymmetricMemory(copy, [peer.data_ptr() for peer in copies], copies) for copy in copies]
