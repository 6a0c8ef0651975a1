"""One rank's experts of one layer, as a torch.nn.Module."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from megamoe import _collectives, _module_state, _moves, _sharding, symmetric
from megamoe._activation import make_activation
from megamoe._checks import FLOATS, Pair, Tokens, check_choice, check_range, check_tensor, check_tokens, is_dense
from megamoe._identity import Identity
from megamoe._layer_checks import LayerWeights, check_buffer, check_routing
from megamoe._memory import awaiting_collectives
from megamoe._native import FEATURE_STEP
from megamoe._tags import check_tag
from megamoe.buffer import SymmBuffer
from megamoe.fused import call_layer
from megamoe.placement import Placement, check_placement, propose_placement
from megamoe.weights import ENCODINGS, PROJECTIONS, encoding_of, layer_shapes, prepare_replacement

_PAIRS = [(f"{name}_blocks", f"{name}_row_scales") for name in _module_state.PACKED]


class MegaMoE(torch.nn.Module):
    """Holds this rank's packed experts, without copying them. Any number of layers may share `buffer`.

    With no weights, the experts are zero, in `encoding`, until `load_state_dict` or `replace_expert` fills them.
    `placement` gives the logical expert in each of the buffer's slots, on all ranks: a layer that has one takes
    logical ids, and its experts can move. Ranks check that they call the same layer, by `tag`, or else by the order
    in which they made their layers.
    """

    # The state. Users store these names and formats, so a change needs a migration.
    l1_blocks: torch.Tensor
    l1_row_scales: torch.Tensor
    l2_blocks: torch.Tensor
    l2_row_scales: torch.Tensor
    l1_bias: torch.Tensor | None
    l2_bias: torch.Tensor | None
    shared_l1_blocks: torch.Tensor | None
    shared_l1_row_scales: torch.Tensor | None
    shared_l2_blocks: torch.Tensor | None
    shared_l2_row_scales: torch.Tensor | None
    slots: torch.Tensor  # int64: this rank's first slot, and the number of slots on all ranks
    placement: torch.Tensor | None

    recv_stats: torch.Tensor  # int32 [local experts]: rows received

    @awaiting_collectives
    def __init__(
        self,
        buffer: SymmBuffer,
        l1_weights: Pair | None = None,
        l2_weights: Pair | None = None,
        *,
        activation: str = "swiglu",
        activation_clamp: float | None = None,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        fast_math: bool = True,
        l1_bias: torch.Tensor | None = None,
        l2_bias: torch.Tensor | None = None,
        shared_l1_weights: Pair | None = None,
        shared_l2_weights: Pair | None = None,
        placement: Placement | None = None,
        encoding: str = "mxfp4",
        shared_intermediate_hidden: int | None = None,
        tag: int | None = None,
    ) -> None:
        super().__init__()
        check_buffer(buffer)
        make_activation(activation, activation_clamp, fast_math, activation_alpha, activation_beta)
        check_choice("encoding", encoding, ENCODINGS)
        experts = None if placement is None else check_placement(placement, buffer.num_experts)
        self.buffer = buffer
        self._identify(0 if tag is None else tag, buffer.num_layers + 1 if tag is None else 0)
        self.activation, self.activation_clamp, self.fast_math = activation, activation_clamp, fast_math
        self.activation_alpha, self.activation_beta = activation_alpha, activation_beta
        self.num_logical_experts = buffer.num_experts if experts is None else max(experts) + 1
        self._first_slot = buffer.rank * buffer.num_local_experts
        self._was_made_empty = l1_weights is None

        device = buffer.device
        with torch.inference_mode(False):  # These are written later, perhaps outside that mode.
            if l1_weights is None and l2_weights is None:
                l1_weights, l2_weights = (shape.zeros(device, encoding) for shape in buffer.weight_shapes)
            if l1_weights is None or l2_weights is None:
                raise TypeError("one of l1_weights and l2_weights is None; pass both, or neither")
            if shared_intermediate_hidden is not None:
                if shared_l1_weights or shared_l2_weights:
                    raise TypeError("shared_intermediate_hidden is given beside shared weights; pass one or the other")
                shared_l1_weights, shared_l2_weights = _zero_expert(buffer, shared_intermediate_hidden, encoding)
            LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights).check(buffer)
            pairs = l1_weights, l2_weights, shared_l1_weights, shared_l2_weights
            for name, pair in zip(_module_state.PACKED, pairs, strict=True):
                self._register_pair(name, pair)
            for name, bias in (("l1_bias", l1_bias), ("l2_bias", l2_bias)):
                self.register_buffer(name, None if bias is None else _as_the_kernel_reads(bias))
            self.register_buffer("slots", torch.tensor(self.own_slots(), device=device))
            self.register_buffer("placement", None if experts is None else torch.tensor(experts, device=device))
            statistics = torch.zeros(buffer.num_local_experts, dtype=torch.int32, device=device)
            self.register_buffer("recv_stats", statistics, persistent=False)
        # torch.export miscounts the buffers that follow one that is None.
        self._buffers = dict(sorted(self._buffers.items(), key=lambda item: item[1] is None))
        buffer.num_layers += tag is None
        if buffer.group and buffer.num_ranks > 1:
            _sharding.watch_for_data_parallel()

    def _register_pair(self, name: str, pair: Pair | None) -> None:
        self.register_buffer(f"{name}_blocks", None if pair is None else pair[0].detach())
        self.register_buffer(f"{name}_row_scales", None if pair is None else pair[1].detach())

    @property
    def tag(self) -> int:
        return self._tag

    @tag.setter
    def tag(self, tag: int) -> None:
        self._identify(tag, ordinal=0)

    def _identify(self, tag: int, ordinal: int) -> None:
        self._tag, self._ordinal = check_tag(tag), ordinal
        # With plain ints, torch.compile would make a graph for each layer.
        self._symbols = DynamicInt(self._tag), DynamicInt(self._ordinal)

    def own_slots(self) -> list[int]:
        """What `slots` holds in this rank's own state."""
        return [self._first_slot, self.buffer.num_experts]

    @property
    def l1_weights(self) -> Pair:
        return self.l1_blocks, self.l1_row_scales

    @property
    def l2_weights(self) -> Pair:
        return self.l2_blocks, self.l2_row_scales

    @property
    def shared_l1_weights(self) -> Pair | None:
        return self._pair("shared_l1")

    @property
    def shared_l2_weights(self) -> Pair | None:
        return self._pair("shared_l2")

    def _pair(self, name: str) -> Pair | None:
        blocks = getattr(self, f"{name}_blocks")
        return None if blocks is None else (blocks, getattr(self, f"{name}_row_scales"))

    def local_experts(self) -> list[int]:
        """The logical expert in each of this rank's slots."""
        experts = list(range(self.num_logical_experts)) if self.placement is None else self.placement.tolist()
        return experts[self._first_slot :][: self.buffer.num_local_experts]

    def forward(
        self, x: Tokens, topk_idx: torch.Tensor, topk_weights: torch.Tensor, *, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`megamoe.moe` with this layer's experts. Every rank must call, also with no tokens."""
        tag, ordinal = self._symbols if torch.compiler.is_dynamo_compiling() else (self._tag, self._ordinal)
        own: dict[str, Any] = (
            self._buffers | self._parameters
        )  # As attributes, they would take a fifth of the call's time.
        pairs: list[Any] = [None if own[blocks] is None else (own[blocks], own[scales]) for blocks, scales in _PAIRS]
        return call_layer(
            (x, topk_idx, topk_weights),
            LayerWeights(pairs[0], pairs[1], own["l1_bias"], own["l2_bias"], pairs[2], pairs[3]),
            self.buffer,
            own["recv_stats"],
            (self.activation, self.activation_clamp, self.fast_math, self.activation_alpha, self.activation_beta),
            Identity(tag, ordinal, own["slots"], own["placement"], self.num_logical_experts),
            out,
        )

    @awaiting_collectives
    def forward_in_chunks(
        self, x: Tokens, topk_idx: torch.Tensor, topk_weights: torch.Tensor, *, max_tokens: int | None = None
    ) -> torch.Tensor:
        """Runs a batch of any size as calls within the buffer's capacity, with the bits of a single call.

        Every rank must call. `max_tokens` is the largest batch on any rank, and the same on all. Without it the
        ranks agree on it over their process group, which waits for them and cannot be captured.
        """
        buffer, capacity = self.buffer, self.buffer.num_max_tokens_per_rank
        num_tokens = check_tokens("x", x, buffer.hidden, buffer.device).shape[0]
        check_routing(topk_idx, topk_weights, num_tokens, buffer)
        if max_tokens is not None:
            max_tokens = check_range("max_tokens", max_tokens, num_tokens, 1 << 40)
        elif buffer.num_ranks == 1:
            max_tokens = num_tokens
        else:
            group = _collectives.group_of(buffer, "agree on the number of calls", ", or pass max_tokens")
            max_tokens = _collectives.largest(group, num_tokens, buffer.device)
        if max_tokens <= capacity:
            return self.forward(x, topk_idx, topk_weights)

        y = torch.empty((num_tokens, buffer.hidden), dtype=torch.bfloat16, device=buffer.device)
        for first in range(0, max_tokens, capacity):
            rows = slice(first, first + capacity)
            part = x[rows] if isinstance(x, torch.Tensor) else (x[0][rows], x[1][rows])
            self.forward(part, topk_idx[rows], topk_weights[rows], out=y[rows])
        return y

    @awaiting_collectives
    def replace_expert(
        self, expert: int, projection: str, weights: torch.Tensor | Pair, bias: torch.Tensor | None = None
    ) -> None:
        """`megamoe.replace_expert` on each replica of a logical expert that this rank holds, which may be none.

        The projection's bias is replaced too if one is given. Every rank checks the arguments alike.
        """
        expert = check_range("expert", expert, 0, self.num_logical_experts - 1)
        check_choice("projection", projection, PROJECTIONS)
        biases = self.l2_bias if projection == "down" else self.l1_bias
        if bias is not None:
            if biases is None:
                raise ValueError(f"bias is given, but this layer has none for {projection!r}; make the layer with one")
            biases = biases.chunk(2, 1)[projection == "up"] if projection in ("gate", "up") else biases
            check_tensor("bias", bias, FLOATS, (biases.shape[1],))
        write = prepare_replacement(self.l1_weights, self.l2_weights, projection, weights)
        for slot, held in enumerate(self.local_experts()):
            if held == expert:
                write(slot)
                if bias is not None and biases is not None:
                    with torch.inference_mode():
                        biases[slot].copy_(bias)

    def gather_loads(self) -> torch.Tensor:
        """`recv_stats` of every rank, as int64 [ranks, local experts] on the CPU. Every rank must call."""
        group = _collectives.group_of(self.buffer, "gather loads")
        counts = [count % 2**32 for count in self.recv_stats.tolist()]  # The kernel adds without a sign.
        return torch.tensor(symmetric.gather(group, counts, self.buffer.device), device="cpu")

    def rebalance(self) -> int:
        """Moves experts to where `propose_placement` would have them, and zeroes the statistics.

        Every rank must call. Returns the number of slots that changed.
        """
        current = self._movable().tolist()
        changed = self.move_experts(propose_placement(self.gather_loads().flatten(), current, self.buffer.num_ranks))
        self.recv_stats.zero_()
        return changed

    def move_experts(self, placement: Placement) -> int:
        """Changes to `placement` in place, between two calls. Outputs keep their bits, and captured graphs follow.

        Every rank must call, with the same placement. Returns the number of slots that changed.
        """
        group, device = _collectives.group_of(self.buffer, "move experts"), self.buffer.device
        parts = (*self.l1_weights, *self.l2_weights, self.l1_bias, self.l2_bias)

        def propose() -> _moves.Proposal:
            _module_state.check_own_slots(self.slots.tolist(), self, "")
            sizes = [None if part is None else (tuple(part.shape), part.dtype) for part in parts]
            old, new = self._check_new(self._movable()), self._check_new(placement)
            return _moves.Proposal(self.tag, self._ordinal, self.buffer.num_layers, sizes, old, new)

        proposal = symmetric.on_every_rank(group, propose, device, step_name="the move")
        _moves.require_agreement(symmetric.gather(group, proposal, device))
        old, new = proposal.old, proposal.new
        moves = _moves.plan_moves(old, new, self.buffer.num_local_experts)
        if moves:
            # Everything arrives before anything is overwritten, so a failed exchange leaves the layer as it was.
            tensors = [part for part in parts if part is not None]
            arrivals = [_moves.fetch_slices(tensor, moves, group) for tensor in tensors]
            with torch.inference_mode():  # The weights may have been packed in it.
                for tensor, slices in zip(tensors, arrivals, strict=True):
                    for slot, part in slices.items():
                        tensor[slot].copy_(part)
            self._set_placement(new)
        return len(moves)

    def _movable(self) -> torch.Tensor:
        if self.placement is None:
            raise ValueError(
                "this layer was made with placement=None, so it maps no ids and its experts cannot move; "
                f"make it with placement=range({self.buffer.num_experts})"
            )
        return self.placement

    def _check_new(self, placement: Placement) -> list[int]:
        experts = check_placement(placement, self.buffer.num_experts)
        if max(experts) + 1 != self.num_logical_experts:
            raise ValueError(f"placement has {max(experts) + 1} logical experts; place all {self.num_logical_experts}")
        return experts

    def _set_placement(self, experts: list[int]) -> None:
        self._movable().copy_(torch.tensor(experts, device="cpu"))
        self.recv_stats.zero_()  # They counted other experts.

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Refuses a state that would load but mean something else, before any of it is copied."""
        _sharding.unshard(self, state, prefix)
        _module_state.check_slots(self, state, prefix)
        with torch.inference_mode(False):
            is_open = self._was_made_empty and self.shared_l1_blocks is None
            room = _module_state.room_for_shared_expert(self, state, prefix) if is_open else {}
        _module_state.check_weights(self, state, prefix, gains_shared_expert=bool(room))
        saved_placement = state.get(prefix + "placement")
        experts = None if saved_placement is None or self.placement is None else self._check_new(saved_placement)
        for name, pair in room.items():
            self._register_pair(name, pair)
        super()._load_from_state_dict(state, prefix, *arguments)
        if self.recv_stats.is_meta and not self.l1_blocks.is_meta:  # With assign=True, only the state has left "meta".
            with torch.inference_mode(False):
                self.recv_stats = torch.zeros_like(self.recv_stats, device=self.l1_blocks.device)
        if experts is not None:
            self.recv_stats.zero_()  # They counted other experts.

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Keeps `model.half()` and the like from rounding the row scales and biases, by showing them as integers."""

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            return (
                convert(tensor.view(torch.int32)).view(tensor.dtype) if tensor.is_floating_point() else convert(tensor)
            )

        slots, statistics = self.slots, self.recv_stats
        super()._apply(keeping_dtype, recurse)
        # `to_empty` leaves garbage, and filling in the experts by other means than a state would not replace it.
        with torch.inference_mode(False):
            if self.slots is not slots:
                values = self.own_slots() if slots.is_meta else slots.tolist()
                self.slots = torch.tensor(values, device=self.slots.device)
            if self.recv_stats is not statistics:
                counts = torch.zeros_like(statistics, device="cpu") if statistics.is_meta else statistics
                self.recv_stats = counts.to(self.recv_stats.device, copy=True)
        return self

    def extra_repr(self) -> str:
        buffer = self.buffer
        return (
            f"{buffer.num_local_experts} of {buffer.num_experts} experts, hidden={buffer.hidden}, "
            f"intermediate={buffer.intermediate_hidden}, topk={buffer.num_topk}, activation={self.activation}, "
            f"activation_clamp={self.activation_clamp}, bias={self.l1_bias is not None or self.l2_bias is not None}, "
            f"encoding={encoding_of(self.l1_weights)}, shared_expert={self.shared_l1_blocks is not None}"
        )


def _zero_expert(buffer: SymmBuffer, intermediate: int, encoding: str) -> Iterator[Pair]:
    widest = buffer.config.widest_intermediate
    width = check_range("shared_intermediate_hidden", intermediate, FEATURE_STEP, widest, FEATURE_STEP)
    return (shape.zeros(buffer.device, encoding) for shape in layer_shapes(1, buffer.hidden, width))


def _as_the_kernel_reads(bias: torch.Tensor) -> torch.Tensor:
    """Or every call would convert it."""
    dtype = torch.bfloat16 if bias.dtype == torch.bfloat16 else torch.float32
    return bias.detach().to(dtype, copy=not is_dense(bias), memory_format=torch.contiguous_format)
