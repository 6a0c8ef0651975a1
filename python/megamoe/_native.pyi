from collections.abc import Sequence
from enum import Enum

MAX_RANKS: int
MAX_EXPERTS: int
MAX_TOPK: int
MAX_FEATURES: int
MAX_SLOTS: int
MAX_ROWS: int
MAX_TILE_ROWS: int
GROUP_K: int
BLOCK_K: int
LINE_BYTES: int
FEATURE_STEP: int
BLOCK_ROWS: int
ROW_ALIGNMENT: int
WEIGHT_FORMAT_VERSION: int
STATUS_BYTES: int
CALL_NUMBERS: int
MAX_RELAY_TEAMS: int
RELAY_TEAMS_PER_SM: int
TRACK_NAMES: list[str]
ACTIVITY_NAMES: list[str]

class TokenFacts:
    id: int
    def staged_position(self, row: int, k: int) -> int: ...

class EncodingFacts:
    id: int
    block_bytes: int
    token_type: str
    is_in_place: bool
    has_groups: bool
    max_exponent_offset: int

TOKEN_TYPES: dict[str, TokenFacts]
ENCODINGS: dict[str, EncodingFacts]

class Shape:
    def __init__(
        self,
        num_ranks: int,
        num_experts: int,
        max_tokens: int,
        topk: int,
        hidden: int,
        intermediate: int,
        widest_intermediate: int,
        value_bytes: int,
    ) -> None: ...
    def max_rows(self) -> int: ...
    def default_ring_rows(self) -> int: ...

class Layout:
    symmetric_bytes: int
    scratch_bytes: int
    ready_flags: int
    nonces: int
    symmetric_data: int
    scratch_data: int
    calls_ended: int
    failed: int
    worker_tickets: int
    outbox: int
    results: int
    x: int
    x_sf: int
    topk_idx: int
    topk_weights: int
    def __init__(self, shape: Shape, ring_rows: int) -> None: ...

class Cause(Enum):
    TIMEOUT = ...
    OTHER_KIND_OF_CALL = ...
    PEER_GAVE_UP = ...
    CANCELLED = ...
    OVERLAP = ...
    DISAGREEMENT = ...
    HOST_ERROR = ...

class Failure:
    wait: str
    peer: int
    expected: str
    seen: str
    aborted_rank: int

INVALID_PLACEMENT: int
OTHER_RANKS_EXPERTS: int
ORDINALS: int

class IdentitySource:
    def __init__(
        self, tag: int, ordinal: int, num_layers: int, token_type: int, placement_digest: int, slots: int
    ) -> None: ...
    def with_tag_inverted(self) -> IdentitySource: ...

class Identity:
    tag: int
    ordinal: int
    token_type: int
    experts: int
    def __init__(self, words: Sequence[int]) -> None: ...
    def is_other_layer(self, other: Identity) -> bool: ...
    def agrees_with(self, first: Identity) -> bool: ...

class Disagreement:
    peer: int
    first: Identity
    theirs: Identity

class Rank:
    num_workers: int
    placement_digest: int
    def __init__(
        self,
        shape: Shape,
        layout: Layout,
        index: int,
        num_workers: int,
        has_relay: bool,
        timeout_ns: int,
        status: int,
        scratch: int,
        symmetric: list[int],
        owner: object,
    ) -> None: ...
    def narrowed(self, max_tokens: int, hidden: int) -> Rank: ...
    def alone(self, intermediate: int) -> Rank: ...
    def pull_from(self, outbox: int) -> None: ...
    def push_to(self, slots: int) -> None: ...
    def cancel_waits(self, cancelled: bool) -> None: ...
    def failure(self) -> tuple[Cause, Failure, Disagreement] | None: ...

class TokenFormat(Enum):
    BF16 = ...
    FP8_UE8M0 = ...
    FP8_FP32 = ...

class TokenRows:
    def __init__(self, values: int, scales: int, format: TokenFormat, k: int) -> None: ...

class Routing:
    num_tokens: int
    def __init__(self, ids: int, ids_are_64_bit: bool, weights: int, num_tokens: int) -> None: ...

class PackedWeights:
    def __init__(
        self,
        blocks: int,
        row_scales: int,
        num_rows: int,
        k: int,
        gated: bool,
        encoding: int,
        num_groups: int,
        record_bytes: int,
        bias: int,
        bias_is_bf16: bool,
    ) -> None: ...

class StagedRows:
    def __init__(self, codes: int, scales: int, capacity: int) -> None: ...

class Grouping:
    def __init__(self, rows_per_expert: int, num_experts: int, max_rows: int) -> None: ...

class Timeline:
    def __init__(self, marks: int, marks_per_track: int) -> None: ...

class ActivationKind(Enum):
    SWIGLU = ...
    SWIGLUSTEP = ...
    SITU = ...
    GEGLU = ...
    RELU2 = ...

class Activation:
    is_gated: bool
    def __init__(self, clamp: float, fast_math: bool, kind: ActivationKind, alpha: float, beta: float) -> None: ...

class Scoring(Enum):
    SOFTMAX = ...
    SIGMOID = ...
    SQRTSOFTPLUS = ...

class RouterRule:
    def __init__(
        self, scoring: Scoring, topk: int, num_groups: int, topk_groups: int, renormalize: bool, scale: float
    ) -> None: ...

class RouterSizes:
    num_parts: int
    def __init__(self, num_tokens: int, hidden: int, num_experts: int, gate_is_fp32: bool) -> None: ...

class OrderedRows:
    def __init__(self, rows: StagedRows, places: int, width: int) -> None: ...

class ExpertRows:
    def __init__(self, first_rows: int, counts: int, num_experts: int, max_rows: int) -> None: ...

class RelayLayout:
    num_bytes: int
    num_nodes: int
    byte_counts: list[int]
    def __init__(self, shape: Shape, own: Layout, ranks_per_node: int) -> None: ...
    def partner(self, rank: int, hop: int) -> int: ...
    def address_for(self, rank: int, peer: int, addresses: list[int]) -> int: ...

class RelayCall:
    def __init__(
        self,
        rank: Rank,
        layout: RelayLayout,
        partners: list[int],
        num_teams: int,
        most_put_bytes: int,
        routing: Routing,
        token_bytes: int,
        in_phases: bool,
        has_shared: bool,
        identity_source: IdentitySource,
    ) -> None: ...
    def __bytes__(self) -> bytes: ...
    def run_on_cpu(self) -> None: ...
    def abandon_on_cpu(self) -> None: ...

class MessageFormat:
    line_bytes: int
    has_chunks: bool
    header_bytes: int
    fixed_lines: int
    def __init__(self, shape: Shape, decode_tokens: int, chunk_tokens: int) -> None: ...

class Payload: ...

class Batch:
    def __init__(
        self,
        format: MessageFormat,
        rank: int,
        quantizes: bool,
        x: TokenRows,
        routing: Routing,
        places: int,
        identity_source: IdentitySource,
    ) -> None: ...
    def fixed(self) -> Payload: ...
    def chunk(self, index: int, lines: list[int], results: list[int]) -> Payload: ...

class Backend:
    def pack(
        self,
        codes: int,
        scales: int,
        zero_points: int,
        factors: int,
        num_experts: int,
        first_row: int,
        num_rows: int,
        packed: PackedWeights,
    ) -> None: ...
    def activation_gradient(
        self,
        experts: ExpertRows,
        expert_of_row: int,
        activation: Activation,
        intermediate: int,
        gate_up: int,
        tokens: OrderedRows,
        weights: int,
        bias: tuple[int, bool],
        routing_weights: int,
        hidden_gradient: int,
        hidden_gradient_places: int,
        hidden: StagedRows,
        gate_up_gradient: StagedRows,
        routing_gradient: int,
    ) -> None: ...
    def weight_gradient(
        self,
        experts: ExpertRows,
        outputs: OrderedRows,
        inputs: OrderedRows,
        out: int,
        accumulates: bool,
        num_workers: int,
    ) -> None: ...
    def route(
        self,
        sizes: RouterSizes,
        rule: RouterRule,
        x: int,
        gate: int,
        gate_bias: tuple[int, bool],
        selection_bias: tuple[int, bool],
        is_padding: int,
        parts: int,
        logits: int,
        ids: int,
        weights: int,
    ) -> None: ...
    def map_experts(
        self, logical: Routing, topk: int, table: int, num_logical: int, num_physical: int, rank: int, physical: int
    ) -> None: ...
    def place_experts(
        self,
        logical: Routing,
        topk: int,
        placement: int,
        num_logical: int,
        num_physical: int,
        rank: int,
        physical: int,
        digest: int,
    ) -> None: ...
    def take_turn(self) -> None: ...
    def handshake(self, rank: Rank, nonce: int, echoes: int) -> None: ...
    def fused(
        self,
        rank: Rank,
        x: TokenRows,
        routing: Routing,
        up: PackedWeights,
        down: PackedWeights,
        activation: Activation,
        y: int,
        statistics: int,
        timeline: Timeline,
        shared: tuple[PackedWeights, PackedWeights] | None,
        shared_rows: int,
        shared_gates: int,
        identity_source: IdentitySource,
    ) -> None: ...
    def dispatch(
        self,
        rank: Rank,
        token_type: int,
        x: TokenRows,
        routing: Routing,
        tokens: StagedRows,
        routing_weights: int,
        homes: int,
        rows_per_expert: int,
        statistics: int,
        identity_source: IdentitySource,
    ) -> None: ...
    def stage(self, token_type: int, x: TokenRows, num_rows: int, out: StagedRows) -> None: ...
    def gemm(
        self,
        tokens: StagedRows,
        weights: PackedWeights,
        grouping: Grouping,
        out: int,
        num_workers: int,
        bias_factors: int,
    ) -> None: ...
    def swiglu(
        self,
        token_type: int,
        gate_up: int,
        routing_weights: int,
        intermediate: int,
        grouping: Grouping,
        activation: Activation,
        out: StagedRows,
    ) -> None: ...
    def combine(
        self,
        rank: Rank,
        rows: int,
        homes: int,
        grouping: Grouping,
        routing: Routing,
        y: int,
        shared_rows: int,
        shared_gates: int,
    ) -> None: ...
    def plan(self, batch: Batch, lines: int) -> None: ...
    def write_lines(self, payload: Payload, lines: int, in_graph: bool) -> None: ...
    def read_lines(
        self, local: Rank, format: MessageFormat, lines: int, num_tokens: int, is_fixed: bool, is_quantized: bool
    ) -> None: ...
    def reply(
        self, local: Rank, format: MessageFormat, lines: int, num_lines: int, results: list[int], out: int
    ) -> None: ...
    def sum_replies(
        self, local: Rank, payload: Payload, replies: int, shared_rows: int, shared_gates: int, y: int, received: int
    ) -> None: ...
    def count(self, count: int) -> None: ...
    def fill_nan_if(self, flag: int, values: int, num_values: int) -> None: ...

def cpu_backend() -> Backend: ...

# Only in a build with nvcc.
PORTABLE_ARCHITECTURES: list[int]
NVCC_VERSION: str

def cuda_backend(device: int, stream: int, portable: bool, shared_bytes_limit: int) -> Backend: ...
