"""Runs a transformers model's experts on megamoe, through its experts interface. See docs/transformers.md."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from megamoe._runtime import groups
from megamoe._runtime.checks import parts_of
from megamoe._runtime.devices import DeviceLike, resolve_device
from megamoe._runtime.extras import needing_extra
from megamoe._runtime.tags import tag_for
from megamoe.buffer import SymmBuffer, get_symm_buffer_for_mega_moe
from megamoe.formats.encoding import Encoding
from megamoe.formats.packed import encoding_of
from megamoe.formats.table import DEFAULT_ENCODING, encoding_named, widest_tokens
from megamoe.integrations._converted import IMPLEMENTATION, run_layer
from megamoe.module import MegaMoE
from megamoe.transports.config import DEFAULT_TIMEOUT_S
from megamoe.weights import transform_weights_for_mega_moe

with needing_extra("transformers"):
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    from megamoe.integrations._expanded_experts import check_expanded
    from megamoe.integrations._experts_module import ExpertsModule, find_experts
    from megamoe.integrations._llama4 import ConvertedMoe, ExpertsView
    from megamoe.integrations._routers import replace_router
    from megamoe.integrations._shared_expert import (
        SHARED_ENCODING,
        FusedAway,
        NotFusableError,
        SharedExpert,
        find_shared_expert,
    )
    from megamoe.integrations._stored_experts import Source, StoredExperts
    from megamoe.integrations._trained import TrainedLayer, keep_saving

__all__ = ["IMPLEMENTATION", "Conversion", "convert"]

_TRAINED_ENCODING = "bf16"


@dataclass(frozen=True)
class Conversion:
    layers: dict[str, MegaMoE]  # by the name of the experts module that each serves
    buffers: list[SymmBuffer]  # one, unless layers differ in size or device
    routed: list[str] = field(default_factory=list)  # the layers whose router `megamoe.route` has replaced
    shared: list[str] = field(default_factory=list)  # the layers that also run their block's shared expert

    def check(self) -> None:
        """Waits for the device, and raises CallFailedError if a call failed there."""
        for buffer in self.buffers:
            buffer.check()

    def destroy(self) -> None:
        for buffer in self.buffers:
            buffer.destroy()


def convert(
    model: Any,
    group: dist.ProcessGroup | None = None,
    *,
    num_max_tokens_per_rank: int = 2048,
    chunked: bool = True,
    num_topk: int | None = None,
    device: DeviceLike = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    encoding: str | None = None,
    checkpoint: Source | None = None,
    router: bool = False,
    router_dtype: torch.dtype | None = None,
    shared_expert: bool = False,
    trainable: bool = False,
) -> Conversion:
    """Moves a loaded model's routed experts to megamoe, in place. Floating ones get `encoding`, or else MXFP4.

    Given the `checkpoint` that the model came from, it reads the experts from there, and they keep their encoding.
    With `router`, `megamoe.route` replaces each router that is one of its forms, and reads its gate in `router_dtype`.
    With `shared_expert`, a block's shared expert moves too. With `trainable`, the experts stay parameters, are
    multiplied in BF16, and are saved by `save_pretrained`.

    With a `group`, every rank calls with the same whole model, keeps its share of the experts, and then runs its own
    batches, in step with the others. `chunked` lets a batch exceed the capacity. `device` is where the experts go,
    if not where they are. If anything is refused, the model is left as it was, on every rank.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; pass a torch.distributed process group that has this rank, or None")
    rank, num_ranks = (0, 1) if group is None else (group.rank(), group.size())

    shared: dict[str, SharedExpert] = {}

    def pack_all() -> list[tuple[ExpertsModule, dict[str, Any]]]:
        _check_router_dtype(router_dtype, router)
        if trainable and (encoding not in (None, _TRAINED_ENCODING) or checkpoint is not None):
            raise ValueError(
                f"trainable is True, which keeps the model's own floating weights, but encoding is {encoding!r} and "
                f"checkpoint is {checkpoint!r}; leave both out"
            )
        target, found = (
            encoding_named(DEFAULT_ENCODING if encoding is None else encoding),
            find_experts(model, num_topk),
        )
        reread = [experts for experts in found if checkpoint is not None or experts.stands_in]
        for experts in found:
            _check_split(experts, num_ranks)
            if trainable:
                experts.require_trainable()
            if experts not in reread:
                experts.require_weights()
        check_expanded(model.name_or_path, [experts for experts in found if experts not in reread])
        stored = StoredExperts(model.name_or_path if checkpoint is None else checkpoint, reread) if reread else None
        shared.update(_find_shared_experts(found) if shared_expert else {})

        def pack(experts: ExpertsModule) -> dict[str, Any]:
            place = resolve_device(experts.device if device is None else device)
            fused = shared[experts.name].keywords(place, trainable) if experts.name in shared else {}
            return pack_routed(experts, place) | fused

        def pack_routed(experts: ExpertsModule, place: torch.device) -> dict[str, Any]:
            share = experts.num_experts // num_ranks
            own = range(rank * share, (rank + 1) * share)
            if stored is not None and experts in reread:
                return stored.read(experts, own, place, encoding)
            rows = slice(own.start, own.stop)
            if trainable:
                return experts.floating(rows, place) | experts.biases(rows, place)
            return _pack(experts, rows, place, target)

        return [(experts, pack(experts)) for experts in found]

    layers: dict[str, MegaMoE] = {}
    buffers: dict[tuple[object, ...], SymmBuffer] = {}
    packed = groups.on_every_rank(group, pack_all, _meeting_device(model, device), step_name="the conversion")
    is_rounding = not trainable and not all(experts.encoding or experts.stands_in for experts, _ in packed)
    if encoding is checkpoint is None and is_rounding:
        warnings.warn(
            "convert rounds floating experts to MXFP4, which costs accuracy. To keep them exactly, pass "
            "encoding='bf16', or, if transformers has expanded quantized ones, their checkpoint. "
            "To round them without this warning, name another encoding",
            stacklevel=2,
        )
    encodings = [_TRAINED_ENCODING if trainable else encoding_of(weights["l1_weights"]) for _, weights in packed]
    token_dtype = widest_tokens(*encodings, *(SHARED_ENCODING for _ in shared)).dtype
    for experts, weights in packed:
        place = parts_of(weights["l1_weights"])[0].device
        sizes = experts.num_experts, num_max_tokens_per_rank, experts.topk, experts.hidden, experts.intermediate
        shared_width = weights["shared_l2_weights"].shape[1] if experts.name in shared else 1
        num_shared = -(-shared_width // experts.intermediate)
        key = (*sizes, place, num_shared)
        if key not in buffers:
            buffers[key] = get_symm_buffer_for_mega_moe(
                group, *sizes, place, timeout_s, token_dtype=token_dtype, num_shared_experts=num_shared
            )
        layers[experts.name] = MegaMoE(
            buffers[key], **weights, **experts.activation.keywords(), tag=tag_for(experts.name), trainable=trainable
        )
    if trainable:
        _hand_over_training(model, [(experts, layers[experts.name]) for experts, _ in packed], shared)

    for experts in (experts for experts, _ in packed if experts.stands_in):
        experts.parent.__class__, experts.parent.experts = GptOssMLP, experts.module.train(model.training)
        vars(experts.parent).pop("forward", None)  # Some versions put the packed block's there.
    if not all(isinstance(experts.module, ExpertsView) for experts, _ in packed):
        model.set_experts_implementation(IMPLEMENTATION)
    for experts, _ in packed:
        module = model.get_submodule(experts.name)
        if isinstance(experts.module, ExpertsView):
            model.get_submodule(experts.name.rpartition(".")[0]).__class__ = ConvertedMoe
        else:
            module.config._experts_implementation = IMPLEMENTATION  # The call above skips configs that it cannot trace.
        module.megamoe, module.megamoe_chunked = layers[experts.name], chunked
        _release_weights(module, experts.parameter_names(), experts.device)
    for each in shared.values():
        model.set_submodule(each.name, FusedAway().train(model.training))
    routed = [experts.name for experts, _ in packed if router and replace_router(experts, router_dtype)]
    if router and (left := [name for name in layers if name not in routed]):
        warnings.warn(
            f"router=True leaves {len(left)} of {len(layers)} routers to transformers, first that of {left[0]}: "
            "megamoe.route does not compute the same. Their bits may depend on the batch",
            stacklevel=2,
        )
    return Conversion(layers, list(buffers.values()), routed, list(shared))


def _check_router_dtype(dtype: torch.dtype | None, router: bool) -> None:
    if dtype not in (None, torch.bfloat16, torch.float32):
        raise ValueError(f"router_dtype is {dtype!r}; use torch.bfloat16, torch.float32 or None")
    if dtype is not None and not router:
        raise ValueError(f"router_dtype is {dtype}, which only megamoe's router reads; pass router=True too")


def _find_shared_experts(found: list[ExpertsModule]) -> dict[str, SharedExpert]:
    shared, reasons = {}, []
    for experts in found:
        try:
            shared[experts.name] = find_shared_expert(experts)
        except NotFusableError as reason:
            reasons.append(f"{experts.name}: {reason}")
    if reasons:
        warnings.warn(
            f"shared_expert=True fuses none in {len(reasons)} of {len(found)} layers, first {reasons[0]}", stacklevel=5
        )
    return shared


def _hand_over_training(
    model: Any, converted: list[tuple[ExpertsModule, MegaMoE]], shared: dict[str, SharedExpert]
) -> None:
    from megamoe.integrations.trainer import refuse_other_trainers  # It is slow to import.

    refuse_other_trainers()
    trained = {}
    for experts, layer in converted:
        shared_names = shared[experts.name].stored_names() if experts.name in shared else {}
        for ours, theirs in experts.layout().names.items():
            layer.get_parameter(ours).requires_grad_(getattr(experts.module, theirs).requires_grad)
        for ours, parts in shared_names.items():
            layer.get_parameter(ours).requires_grad_(model.get_parameter(parts[0]).requires_grad)
        trained[experts.name] = TrainedLayer(layer, experts.layout(), shared_names)
    keep_saving(model, trained)


def _meeting_device(model: Any, device: DeviceLike) -> torch.device | None:
    """NCCL would meet on the current GPU, which is number 0 on every rank that has only named its own to the model."""
    with suppress(ValueError, RuntimeError, TypeError, AttributeError):  # Those are reported once the ranks have met.
        if device is not None:
            return resolve_device(device)
        return next((weights.device for weights in model.parameters() if weights.is_cuda), None)
    return None


def _check_split(experts: ExpertsModule, num_ranks: int) -> None:
    if num_ranks > 1 and experts.is_sharded:
        raise ValueError(
            f"group has {num_ranks} ranks, but transformers has already split {experts.name} and sums its output; "
            "pass group=None, or load the whole model on every rank"
        )
    if experts.num_experts % num_ranks:
        raise ValueError(f"group has {num_ranks} ranks; use a divisor of the {experts.num_experts} of {experts.name}")


def _pack(experts: ExpertsModule, own: slice, device: torch.device, target: Encoding) -> dict[str, Any]:
    """This rank's weights and biases, as keywords of MegaMoE."""
    encoding = experts.encoding or target
    try:
        stored = experts.quantized(own, device, encoding)
        l1, l2 = transform_weights_for_mega_moe(*stored, encoding=encoding.name, gated=experts.activation.is_gated)
    except ValueError as error:
        raise ValueError(f"{experts.name}: {error}") from error
    return {"l1_weights": l1, "l2_weights": l2, **experts.biases(own, device)}


def _release_weights(module: torch.nn.Module, names: list[str], device: torch.device) -> None:
    """Leaves empty ones of the same kind: transformers sums a module's output over ranks only if they are sharded."""
    for name in names:
        if (weights := getattr(module, name, None)) is not None:
            empty = torch.empty((0, 0, 0), dtype=weights.dtype, device=device)
            if isinstance(weights, DTensor):
                empty = DTensor.from_local(empty, weights.device_mesh, weights.placements)
            setattr(module, name, torch.nn.Parameter(empty, requires_grad=False))


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, run_layer)
ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, run_layer)
