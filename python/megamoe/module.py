"""One rank's experts of one layer, as a torch.nn.Module."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.sym_node import DynamicInt

from megamoe._call.activation import Activation
from megamoe._call.checks import check_buffer, check_routing, check_shared_gate
from megamoe._call.identity import Identity
from megamoe._call.layer_weights import LayerWeights, as_multiplied
from megamoe._layer import collectives, loading, moves, sharding
from megamoe._layer.tensors import PACKED, LayerTensors
from megamoe._native import FEATURE_STEP
from megamoe._runtime import groups
from megamoe._runtime.checks import (
    FLOATS,
    Packed,
    Tokens,
    Weights,
    check_choice,
    check_range,
    check_tensor,
    check_tokens,
    is_dense,
    parts_of,
)
from megamoe._runtime.memory import awaiting_collectives
from megamoe._runtime.tags import check_tag
from megamoe._training.operator import Learner
from megamoe.buffer import SymmBuffer
from megamoe.formats.packed import encoding_of, is_read_in_place, layer_shapes
from megamoe.formats.table import DEFAULT_ENCODING, encoding_named
from megamoe.fused import call_layer
from megamoe.placement import Placement, check_placement, propose_placement
from megamoe.weights import PROJECTIONS, prepare_replacement

_KEYS = [(f"{name}_blocks", f"{name}_row_scales") for name in PACKED]


class MegaMoE(LayerTensors):
    """Holds this rank's packed experts, without copying them. Any number of layers may share `buffer`.

    With no weights, the experts are zero, in `encoding`, until `load_state_dict` or `replace_expert` fills them.
    `shared_intermediate_hidden` adds such a shared expert, in `shared_encoding` if it has another.
    `placement` gives the logical expert in each of the buffer's slots, on all ranks: a layer that has one takes
    logical ids, and its experts can move. Ranks check that they call the same layer, by `tag`, or else by the order
    in which they made their layers. A `trainable` layer holds its weights and biases as parameters, in BF16 or FP32.
    """

    @awaiting_collectives
    def __init__(
        self,
        buffer: SymmBuffer,
        l1_weights: Packed | None = None,
        l2_weights: Packed | None = None,
        *,
        activation: str = "swiglu",
        activation_clamp: float | None = None,
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        fast_math: bool = True,
        l1_bias: torch.Tensor | None = None,
        l2_bias: torch.Tensor | None = None,
        shared_l1_weights: Packed | None = None,
        shared_l2_weights: Packed | None = None,
        placement: Placement | None = None,
        encoding: str = DEFAULT_ENCODING,
        shared_intermediate_hidden: int | None = None,
        shared_encoding: str | None = None,
        tag: int | None = None,
        trainable: bool = False,
    ) -> None:
        check_buffer(buffer)
        super().__init__(buffer, bool(trainable))
        gated = Activation(activation, activation_clamp, activation_alpha, activation_beta).is_gated
        encoding_named(encoding)
        shared_encoding = encoding_named(shared_encoding or encoding, "shared_encoding").name
        experts = None if placement is None else check_placement(placement, buffer.num_experts)
        self._identify(0 if tag is None else tag, buffer.num_layers + 1 if tag is None else 0)
        self.activation, self.activation_clamp, self.fast_math = activation, activation_clamp, fast_math
        self.activation_alpha, self.activation_beta = activation_alpha, activation_beta
        self.num_logical_experts = buffer.num_experts if experts is None else max(experts) + 1
        self._was_made_empty, self._has_loaded, self.is_gated = l1_weights is None, False, gated

        device = buffer.device
        with torch.inference_mode(False):  # These are written later, perhaps outside that mode.
            if l1_weights is None and l2_weights is None:
                shapes = layer_shapes(buffer.num_local_experts, buffer.hidden, buffer.intermediate_hidden, gated)
                l1_weights, l2_weights = (shape.zeros(device, encoding) for shape in shapes)
            if l1_weights is None or l2_weights is None:
                raise TypeError("one of l1_weights and l2_weights is None; pass both, or neither")
            if shared_intermediate_hidden is not None:
                if shared_l1_weights is not None or shared_l2_weights is not None:
                    raise TypeError("shared_intermediate_hidden is given beside shared weights; pass one or the other")
                shared_l1_weights, shared_l2_weights = _zero_expert(
                    buffer, shared_intermediate_hidden, shared_encoding, gated
                )
            matrices = l1_weights, l2_weights, shared_l1_weights, shared_l2_weights
            if trainable:
                _check_trainable(matrices, placement)
            weights = LayerWeights(l1_weights, l2_weights, l1_bias, l2_bias, shared_l1_weights, shared_l2_weights)
            (weights.multiplied() if trainable else weights).check(buffer, gated)
            self._anchor = (
                torch.zeros(1, device=device, requires_grad=True) if trainable and buffer.num_ranks > 1 else None
            )
            for name, packed in zip(PACKED, matrices, strict=True):
                self._register_packed(name, packed)
            for name, bias in (("l1_bias", l1_bias), ("l2_bias", l2_bias)):
                self._register_weights(name, None if bias is None else _as_the_kernel_reads(bias))
            self.register_buffer("slots", torch.tensor(self.own_slots(), device=device))
            self.register_buffer("placement", None if experts is None else torch.tensor(experts, device=device))
            statistics = torch.zeros(buffer.num_local_experts, dtype=torch.int32, device=device)
            self.register_buffer("recv_stats", statistics, persistent=False)
        # torch.export miscounts the buffers that follow one that is None.
        self._buffers = dict(sorted(self._buffers.items(), key=lambda item: item[1] is None))
        buffer.num_layers += tag is None
        if buffer.group and buffer.num_ranks > 1:
            sharding.watch_for_data_parallel()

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

    def local_experts(self) -> list[int]:
        """The logical expert in each of this rank's slots."""
        experts = list(range(self.num_logical_experts)) if self.placement is None else self.placement.tolist()
        return experts[self._first_slot :][: self.buffer.num_local_experts]

    def forward(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`megamoe.moe` with this layer's experts. Every rank must call, also with no tokens."""
        tag, ordinal = self._symbols if torch.compiler.is_dynamo_compiling() else (self._tag, self._ordinal)
        # As attributes, they would take a fifth of the call's time. compressed-tensors replaces both dicts with
        # mappings of its own, which have no `|`.
        own: dict[str, Any] = {**self._buffers, **self._parameters}
        packed = [own[blocks] if own[scales] is None else (own[blocks], own[scales]) for blocks, scales in _KEYS]
        weights = LayerWeights(packed[0], packed[1], own["l1_bias"], own["l2_bias"], packed[2], packed[3], shared_gate)
        return call_layer(
            (x, topk_idx, topk_weights),
            weights.multiplied() if self.trainable else weights,
            self.buffer,
            own["recv_stats"],
            Activation(
                self.activation, self.activation_clamp, self.activation_alpha, self.activation_beta, self.fast_math
            ),
            Identity(tag, ordinal, own["slots"], own["placement"], self.num_logical_experts),
            out,
            Learner(weights, self._anchor) if self.trainable else None,
        )

    @awaiting_collectives
    def forward_in_chunks(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        max_tokens: int | None = None,
        shared_gate: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Runs a batch of any size as calls within the buffer's capacity, with the bits of a single call.

        Every rank must call. `max_tokens` is the largest batch on any rank, and the same on all. Without it the
        ranks agree on it over their process group, which waits for them and cannot be captured.
        """
        buffer, capacity = self.buffer, self.buffer.num_max_tokens_per_rank
        num_tokens = check_tokens("x", x, buffer.hidden, buffer.device).shape[0]
        check_routing(topk_idx, topk_weights, num_tokens, buffer)
        if shared_gate is not None:
            check_shared_gate(shared_gate, self.shared_l1_blocks is not None, num_tokens, buffer.device)
        if max_tokens is not None:
            max_tokens = check_range("max_tokens", max_tokens, num_tokens, 1 << 40)
        elif buffer.num_ranks == 1:
            max_tokens = num_tokens
        else:
            group = collectives.group_of(buffer, "agree on the number of calls", ", or pass max_tokens")
            max_tokens = collectives.largest(group, num_tokens, buffer.device)
        if max_tokens <= capacity:
            return self.forward(x, topk_idx, topk_weights, shared_gate=shared_gate)

        y = torch.empty((num_tokens, buffer.hidden), dtype=torch.bfloat16, device=buffer.device)
        for first in range(0, max_tokens, capacity):
            rows = slice(first, first + capacity)
            part = x[rows] if isinstance(x, torch.Tensor) else (x[0][rows], x[1][rows])
            gate = None if shared_gate is None else shared_gate[rows]
            self.forward(part, topk_idx[rows], topk_weights[rows], out=y[rows], shared_gate=gate)
        return y

    @awaiting_collectives
    def replace_expert(self, expert: int, projection: str, weights: Weights, bias: torch.Tensor | None = None) -> None:
        """`megamoe.replace_expert` on each replica of a logical expert that this rank holds, which may be none.

        The projection's bias is replaced too if one is given. Every rank checks the arguments alike.
        """
        expert = check_range("expert", expert, 0, self.num_logical_experts - 1)
        check_choice("projection", projection, PROJECTIONS)
        if self.trainable:
            raise ValueError("this layer is trainable, so its experts are parameters; copy into them under no_grad()")
        biases = self.l2_bias if projection == "down" else self.l1_bias
        if bias is not None:
            if biases is None:
                raise ValueError(f"bias is given, but this layer has none for {projection!r}; make the layer with one")
            biases = (
                biases.chunk(2, 1)[projection == "up"] if self.is_gated and projection in ("gate", "up") else biases
            )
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
        group = collectives.group_of(self.buffer, "gather loads")
        counts = [count % 2**32 for count in self.recv_stats.tolist()]  # The kernel adds without a sign.
        return torch.tensor(groups.gather(group, counts, self.buffer.device), device="cpu")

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
        group, device = collectives.group_of(self.buffer, "move experts"), self.buffer.device
        parts = (*parts_of(self.l1_weights), *parts_of(self.l2_weights), self.l1_bias, self.l2_bias)

        def propose() -> moves.Proposal:
            loading.check_own_slots(self.slots.tolist(), self, "")
            sizes = [None if part is None else (tuple(part.shape), part.dtype) for part in parts]
            old, new = self._check_new(self._movable()), self._check_new(placement)
            return moves.Proposal(self.tag, self._ordinal, self.buffer.num_layers, sizes, old, new)

        proposal = groups.on_every_rank(group, propose, device, step_name="the move")
        moves.require_agreement(groups.gather(group, proposal, device))
        old, new = proposal.old, proposal.new
        plan = moves.plan_moves(old, new, self.buffer.num_local_experts)
        if plan:
            # Everything arrives before anything is overwritten, so a failed exchange leaves the layer as it was.
            tensors = [part for part in parts if part is not None]
            arrivals = [moves.fetch_slices(tensor, plan, group) for tensor in tensors]
            with torch.inference_mode():  # The weights may have been packed in it.
                for tensor, slices in zip(tensors, arrivals, strict=True):
                    for slot, part in slices.items():
                        tensor[slot].copy_(part)
            self._set_placement(new)
        return len(plan)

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
        sharding.unshard(self, state, prefix)
        loading.check_slots(self, state, prefix)
        with torch.inference_mode(False):
            room = loading.make_room(self, state, prefix, self._has_loaded) if self._was_made_empty else {}
        loading.check_weights(self, state, prefix, room)
        saved_placement = state.get(prefix + "placement")
        experts = None if saved_placement is None or self.placement is None else self._check_new(saved_placement)
        for name, packed in room.items():
            self._register_packed(name, packed)
        self._has_loaded |= prefix + "l1_blocks" in state
        super()._load_from_state_dict(state, prefix, *arguments)
        self.follow_parameters()
        if self.recv_stats.is_meta and not self.l1_blocks.is_meta:  # With assign=True, only the state has left "meta".
            with torch.inference_mode(False):
                self.recv_stats = torch.zeros_like(self.recv_stats, device=self.l1_blocks.device)
        if experts is not None:
            self.recv_stats.zero_()  # They counted other experts.

    def extra_repr(self) -> str:
        buffer = self.buffer
        return (
            f"{buffer.num_local_experts} of {buffer.num_experts} experts, hidden={buffer.hidden}, "
            f"intermediate={buffer.intermediate_hidden}, topk={buffer.num_topk}, activation={self.activation}, "
            f"activation_clamp={self.activation_clamp}, bias={self.l1_bias is not None or self.l2_bias is not None}, "
            f"encoding={encoding_of(self.l1_weights)}, shared_expert={self.shared_l1_blocks is not None}"
        )


def _check_trainable(matrices: tuple[Packed | None, ...], placement: Placement | None) -> None:
    for name, weights in zip(PACKED, matrices, strict=True):
        if weights is not None and not is_read_in_place(as_multiplied(weights)):
            raise TypeError(
                f"trainable is True, but {name}_weights is quantized; pass one BF16 or FP32 tensor, "
                "or for an empty layer, name the BF16 encoding"
            )
    if placement is not None:
        raise ValueError(
            "trainable is True, but a placement's replicas would drift apart, and an optimizer's state would not "
            "move with an expert; pass placement=None"
        )


def _zero_expert(buffer: SymmBuffer, intermediate: int, encoding: str, gated: bool) -> Iterator[Packed]:
    widest = buffer.config.widest_intermediate
    width = check_range("shared_intermediate_hidden", intermediate, FEATURE_STEP, widest, FEATURE_STEP)
    return (shape.zeros(buffer.device, encoding) for shape in layer_shapes(1, buffer.hidden, width, gated))


def _as_the_kernel_reads(bias: torch.Tensor) -> torch.Tensor:
    """Or every call would convert it."""
    dtype = torch.bfloat16 if bias.dtype == torch.bfloat16 else torch.float32
    return bias.detach().to(dtype, copy=not is_dense(bias), memory_format=torch.contiguous_format)
