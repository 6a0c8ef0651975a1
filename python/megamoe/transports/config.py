"""What every rank of a buffer must agree on."""

import math
from dataclasses import dataclass, fields
from numbers import Real

import torch

from megamoe import _native
from megamoe._runtime.checks import check_choice, check_features, check_range, plain_integer
from megamoe.formats.table import DEFAULT_TOKENS, token_type_of
from megamoe.formats.token_type import TokenType

DEFAULT_TIMEOUT_S = 600.0
TRANSPORTS = ("auto", "symmetric", "nvshmem", "collective")

BACKWARD_BYTES = 8 << 30
_DECODE_TOKENS = 128
_CHUNK_TOKENS_ON_ALL_RANKS = 8192  # Enough to give a large model's experts about 128 rows each.
_MAX_TIMEOUT_S = 1e8
_MAX_RING_ROWS = 1 << 20


@dataclass(frozen=True)
class BufferConfig:
    num_ranks: int
    num_experts: int
    num_max_tokens_per_rank: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    x_sf_format: str
    ring_rows: int | None
    num_shared_experts: int = 1
    transport: str = "auto"
    decode_tokens: int | None = None
    chunk_tokens: int | None = None
    token_dtype: torch.dtype = DEFAULT_TOKENS.dtype
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, plain_integer(getattr(self, field.name)))

    @property
    def token_type(self) -> TokenType:
        return token_type_of(self.token_dtype)

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.num_ranks

    @property
    def widest_intermediate(self) -> int:
        return self.intermediate_hidden * max(self.num_shared_experts, 1)

    @property
    def spans_nodes(self) -> bool:
        return self.ranks_per_node not in (None, self.num_ranks)

    def node_of(self, rank: int) -> range:
        size = self.ranks_per_node or self.num_ranks
        return range(rank - rank % size, rank - rank % size + size)

    def validate(self) -> None:
        check_range("the number of ranks", self.num_ranks, 1, _native.MAX_RANKS)
        most_experts = _native.MAX_EXPERTS // self.num_ranks * self.num_ranks
        check_range("num_experts", self.num_experts, self.num_ranks, most_experts, self.num_ranks)
        check_range("num_topk", self.num_topk, 1, _native.MAX_TOPK)
        check_range("num_max_tokens_per_rank", self.num_max_tokens_per_rank, 1, _native.MAX_SLOTS // self.num_topk)
        check_features("hidden", self.hidden)
        check_features("intermediate_hidden", self.intermediate_hidden)
        check_range("num_shared_experts", self.num_shared_experts, 0, _native.MAX_FEATURES // self.intermediate_hidden)
        token_type_of(self.token_dtype)
        check_choice("x_sf_format", self.x_sf_format, list(DEFAULT_TOKENS.scale_formats))
        check_choice("transport", self.transport, TRANSPORTS)
        if self.ranks_per_node is not None:
            if self.num_ranks % check_range("ranks_per_node", self.ranks_per_node, 1, self.num_ranks):
                raise ValueError(
                    f"ranks_per_node is {self.ranks_per_node}; use a divisor of the {self.num_ranks} ranks"
                )
            if self.spans_nodes and self.transport == "symmetric":
                raise ValueError(
                    f"ranks_per_node is {self.ranks_per_node}, but transport='symmetric' stays within a node; "
                    "use 'nvshmem' or 'collective'"
                )
        most_received = _native.MAX_SLOTS // self.num_topk // self.num_ranks
        for name, value in (("decode_tokens", self.decode_tokens), ("chunk_tokens", self.chunk_tokens)):
            if value is not None:
                check_range(name, value, 1, most_received)
        if self.ring_rows is not None:
            check_range("ring_rows", self.ring_rows, _native.MAX_TILE_ROWS, _MAX_RING_ROWS, _native.MAX_TILE_ROWS)

    def collective_tokens(self) -> tuple[int, int]:
        """Of a rank's tokens, the most that the collective transport sends in fixed shapes, and in one chunk."""
        capacity = self.num_max_tokens_per_rank
        chunk = self.chunk_tokens or _CHUNK_TOKENS_ON_ALL_RANKS // self.num_ranks
        return min(self.decode_tokens or _DECODE_TOKENS, capacity), min(chunk, capacity)

    def backward_tokens(self, num_tokens: int) -> int:
        """The size of the equal chunks in which a backward pass stays within its memory, whatever the routing."""
        row_bytes = (2 * self.hidden + 6 * self.intermediate_hidden) * torch.bfloat16.itemsize
        most = max(BACKWARD_BYTES // (self.num_ranks * self.num_topk * row_bytes), 1)
        return math.ceil(num_tokens / math.ceil(num_tokens / most))

    def shape(self, max_tokens: int | None = None) -> _native.Shape:
        tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
        widths = self.hidden, self.intermediate_hidden, self.widest_intermediate
        return _native.Shape(
            self.num_ranks, self.num_experts, tokens, self.num_topk, *widths, self.token_dtype.itemsize
        )

    def layout(self) -> _native.Layout:
        shape = self.shape()
        return _native.Layout(shape, self.ring_rows or shape.default_ring_rows())

    def relay_layout(self) -> _native.RelayLayout:
        return _native.RelayLayout(self.shape(), self.layout(), len(self.node_of(0)))


def check_timeout(timeout_s: float) -> None:
    if not (isinstance(timeout_s, Real) and 0 < timeout_s <= _MAX_TIMEOUT_S):
        raise ValueError(f"timeout_s is {timeout_s!r}; use a number of seconds above 0 and up to {_MAX_TIMEOUT_S:g}")
