"""The dispatch and the combine as kernels of their own. Their arguments have been checked."""

from dataclasses import dataclass

import torch

from megamoe import _native
from megamoe._runtime.checks import Inputs
from megamoe._runtime.operands import Operands, optional_address
from megamoe.buffer import SymmBuffer
from megamoe.formats.token_type import TokenType
from megamoe.staged import StagedTokens
from megamoe.transports.protocol import SharedRows
from megamoe.transports.workspace import Workspace


@dataclass(frozen=True)
class Dispatched:
    """A row for each slot, on any rank, that chose one of this rank's experts."""

    tokens: StagedTokens
    routing_weights: torch.Tensor  # float32 [rows]
    rows_per_expert: torch.Tensor  # int32 [local experts]; -1 if the call failed
    homes: torch.Tensor  # int32 [rows]: rank * 2^24 + token * topk + choice
    topk_idx: torch.Tensor  # of this rank's own tokens, which combine reads again


def dispatch_on(
    inputs: Inputs,
    tokens: TokenType,
    on: SymmBuffer | Workspace,
    statistics: torch.Tensor | None,
    identity: _native.IdentitySource,
) -> Dispatched:
    x, topk_idx, topk_weights = inputs
    config, device, num_tokens = on.config, on.device, len(topk_idx)
    rows = config.shape(num_tokens if config.num_ranks == 1 else None).max_rows()
    result = Dispatched(
        tokens=StagedTokens.empty(rows, config.hidden, device, tokens.dtype),
        routing_weights=torch.empty(rows, dtype=torch.float32, device=device),
        rows_per_expert=torch.empty(config.num_local_experts, dtype=torch.int32, device=device),
        homes=torch.empty(rows, dtype=torch.int32, device=device),
        topk_idx=topk_idx,
    )
    operands = Operands()
    routing = operands.routing(topk_idx, topk_weights, num_tokens)
    on.run(
        lambda backend, rank: backend.dispatch(
            rank=rank,
            token_type=tokens.id,
            x=operands.tokens(x),
            routing=routing,
            tokens=result.tokens.native(),
            routing_weights=result.routing_weights.data_ptr(),
            homes=result.homes.data_ptr(),
            rows_per_expert=result.rows_per_expert.data_ptr(),
            statistics=optional_address(statistics),
            identity_source=identity,
        ),
        routing,
    )
    return result


def combine_on(
    rows: torch.Tensor,
    dispatched: Dispatched,
    on: SymmBuffer | Workspace,
    shared: SharedRows,
    y: torch.Tensor,
) -> None:
    operands = Operands()
    shared_rows, shared_gates = shared.addresses(operands)
    on.run(
        lambda backend, rank: backend.combine(
            rank=rank,
            rows=operands.address(rows),
            homes=operands.words(dispatched.homes),
            grouping=operands.grouping(dispatched.rows_per_expert, len(rows)),
            routing=operands.routing(dispatched.topk_idx, None, len(y)),
            y=y.data_ptr(),
            shared_rows=shared_rows,
            shared_gates=shared_gates,
        )
    )
