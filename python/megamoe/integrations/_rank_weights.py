"""Takes one rank's share of a transformers model's experts, in the form that MegaMoE takes. It changes nothing."""

from typing import Any, NamedTuple

import torch

from megamoe._runtime.devices import DeviceLike, resolve_device
from megamoe.formats.encoding import Encoding
from megamoe.formats.packed import encoding_of
from megamoe.formats.table import DEFAULT_ENCODING, encoding_named
from megamoe.integrations._expanded_experts import check_expanded
from megamoe.integrations._experts_module import ExpertsModule, find_experts
from megamoe.integrations._shared_expert import NotFusableError, SharedExpert, find_shared_expert
from megamoe.integrations._stored_experts import Source, StoredExperts
from megamoe.weights import transform_weights_for_mega_moe

_FLOATING_ENCODING = "bf16"  # of trainable and of shared experts


class Request(NamedTuple):
    """The arguments of `convert` that decide the weights."""

    rank: int
    num_ranks: int
    num_topk: int | None
    device: DeviceLike
    encoding: str | None
    checkpoint: Source | None
    shared_expert: bool
    trainable: bool


class RankWeights(NamedTuple):
    """Of one layer."""

    experts: ExpertsModule
    keywords: dict[str, Any]
    encoding: str  # the one with the widest tokens
    shared: SharedExpert | None = None
    reason_to_leave_shared: str | None = None

    @property
    def num_shared_experts(self) -> int:
        width: int = self.keywords["shared_l2_weights"].shape[1] if self.shared else 1
        return -(-width // self.experts.intermediate)


def take_weights(model: Any, request: Request) -> list[RankWeights]:
    encoding, checkpoint = request.encoding, request.checkpoint
    if request.trainable and (encoding not in (None, _FLOATING_ENCODING) or checkpoint is not None):
        raise ValueError(
            f"trainable is True, which keeps the model's own floating weights, but encoding is {encoding!r} and "
            f"checkpoint is {checkpoint!r}; leave both out"
        )
    target = encoding_named(DEFAULT_ENCODING if encoding is None else encoding)
    found = find_experts(model, request.num_topk)
    reread = [experts for experts in found if checkpoint is not None or experts.stands_in]
    for experts in found:
        _check_split(experts, request.num_ranks)
        if request.trainable:
            experts.require_trainable()
        if experts not in reread:
            experts.require_weights()
    check_expanded(model.name_or_path, [experts for experts in found if experts not in reread])
    stored = StoredExperts(model.name_or_path if checkpoint is None else checkpoint, reread) if reread else None
    return [_take_layer(experts, request, target, stored if experts in reread else None) for experts in found]


def _check_split(experts: ExpertsModule, num_ranks: int) -> None:
    if num_ranks > 1 and experts.is_sharded:
        raise ValueError(
            f"group has {num_ranks} ranks, but transformers has already split {experts.name} and sums its output; "
            "pass group=None, or load the whole model on every rank"
        )
    if experts.num_experts % num_ranks:
        raise ValueError(f"group has {num_ranks} ranks; use a divisor of the {experts.num_experts} of {experts.name}")


def _take_layer(
    experts: ExpertsModule, request: Request, target: Encoding, stored: StoredExperts | None
) -> RankWeights:
    share = experts.num_experts // request.num_ranks
    own = slice(request.rank * share, (request.rank + 1) * share)
    device = resolve_device(experts.device if request.device is None else request.device)
    if stored is not None:
        keywords = stored.read(experts, range(own.start, own.stop), device, request.encoding)
    else:
        matrices = experts.floating(own, device) if request.trainable else _pack(experts, own, device, target)
        keywords = matrices | experts.biases(own, device)
    routed = RankWeights(
        experts, keywords, _FLOATING_ENCODING if request.trainable else encoding_of(keywords["l1_weights"])
    )
    if not request.shared_expert:
        return routed
    try:
        shared = find_shared_expert(experts)
    except NotFusableError as reason:
        return routed._replace(reason_to_leave_shared=str(reason))
    return RankWeights(experts, keywords | shared.keywords(device, request.trainable), _FLOATING_ENCODING, shared)


def _pack(experts: ExpertsModule, own: slice, device: torch.device, target: Encoding) -> dict[str, Any]:
    encoding = experts.encoding or target
    try:
        stored = experts.quantized(own, device, encoding)
        l1, l2 = transform_weights_for_mega_moe(*stored, encoding=encoding.name, gated=experts.activation.is_gated)
    except ValueError as error:
        raise ValueError(f"{experts.name}: {error}") from error
    return {"l1_weights": l1, "l2_weights": l2}
