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
from megamoe.formats.table import widest_tokens
from megamoe.integrations._converted import IMPLEMENTATION, run_layer
from megamoe.module import MegaMoE
from megamoe.transports.config import DEFAULT_TIMEOUT_S

with needing_extra("transformers"):
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    from megamoe.integrations._llama4 import ConvertedMoe, ExpertsView
    from megamoe.integrations._rank_weights import RankWeights, Request, take_weights
    from megamoe.integrations._routers import replace_router
    from megamoe.integrations._shared_expert import FusedAway
    from megamoe.integrations._stored_experts import Source
    from megamoe.integrations._trained import TrainedLayer, keep_saving

__all__ = ["IMPLEMENTATION", "Conversion", "convert"]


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
    request = Request(rank, num_ranks, num_topk, device, encoding, checkpoint, shared_expert, trainable)

    def check_and_take() -> list[RankWeights]:
        _check_router_dtype(router_dtype, router)
        return take_weights(model, request)

    taken = groups.on_every_rank(group, check_and_take, _meeting_device(model, device), step_name="the conversion")
    _warn_of(taken, request)
    layers: dict[str, MegaMoE] = {}
    buffers: dict[tuple[object, ...], SymmBuffer] = {}
    token_dtype = widest_tokens(*(each.encoding for each in taken)).dtype
    for each in taken:
        experts, place = each.experts, parts_of(each.keywords["l1_weights"])[0].device
        sizes = experts.num_experts, num_max_tokens_per_rank, experts.topk, experts.hidden, experts.intermediate
        key = (*sizes, place, each.num_shared_experts)
        if key not in buffers:
            buffers[key] = get_symm_buffer_for_mega_moe(
                group, *sizes, place, timeout_s, token_dtype=token_dtype, num_shared_experts=each.num_shared_experts
            )
        options = each.keywords | experts.activation.keywords()
        layers[experts.name] = MegaMoE(buffers[key], **options, tag=tag_for(experts.name), trainable=trainable)
    if trainable:
        _hand_over_training(model, taken, layers)
    _install(model, taken, layers, chunked)

    routed = [each.experts.name for each in taken if router and replace_router(each.experts, router_dtype)]
    if router and (left := [name for name in layers if name not in routed]):
        warnings.warn(
            f"router=True leaves {len(left)} of {len(layers)} routers to transformers, first that of {left[0]}: "
            "megamoe.route does not compute the same. Their bits may depend on the batch",
            stacklevel=2,
        )
    return Conversion(layers, list(buffers.values()), routed, [each.experts.name for each in taken if each.shared])


def _check_router_dtype(dtype: torch.dtype | None, router: bool) -> None:
    if dtype not in (None, torch.bfloat16, torch.float32):
        raise ValueError(f"router_dtype is {dtype!r}; use torch.bfloat16, torch.float32 or None")
    if dtype is not None and not router:
        raise ValueError(f"router_dtype is {dtype}, which only megamoe's router reads; pass router=True too")


def _warn_of(taken: list[RankWeights], request: Request) -> None:
    is_rounding = not request.trainable and not all(each.experts.encoding or each.experts.stands_in for each in taken)
    if request.encoding is request.checkpoint is None and is_rounding:
        warnings.warn(
            "convert rounds floating experts to MXFP4, which costs accuracy. To keep them exactly, pass "
            "encoding='bf16', or, if transformers has expanded quantized ones, their checkpoint. "
            "To round them without this warning, name another encoding",
            stacklevel=3,
        )
    if left := [each for each in taken if each.reason_to_leave_shared]:
        warnings.warn(
            f"shared_expert=True fuses none in {len(left)} of {len(taken)} layers, first {left[0].experts.name}: "
            f"{left[0].reason_to_leave_shared}",
            stacklevel=3,
        )


def _hand_over_training(model: Any, taken: list[RankWeights], layers: dict[str, MegaMoE]) -> None:
    from megamoe.integrations.trainer import refuse_other_trainers  # It is slow to import.

    refuse_other_trainers()
    trained = {}
    for each in taken:
        experts, layer = each.experts, layers[each.experts.name]
        shared_names = each.shared.stored_names() if each.shared else {}
        for ours, theirs in experts.layout().names.items():
            layer.get_parameter(ours).requires_grad_(getattr(experts.module, theirs).requires_grad)
        for ours, parts in shared_names.items():
            layer.get_parameter(ours).requires_grad_(model.get_parameter(parts[0]).requires_grad)
        trained[experts.name] = TrainedLayer(layer, experts.layout(), shared_names)
    keep_saving(model, trained)


def _install(model: Any, taken: list[RankWeights], layers: dict[str, MegaMoE], chunked: bool) -> None:
    found = [each.experts for each in taken]
    for experts in (experts for experts in found if experts.stands_in):
        experts.parent.__class__, experts.parent.experts = GptOssMLP, experts.module.train(model.training)
        vars(experts.parent).pop("forward", None)  # Some versions put the packed block's there.
    if not all(isinstance(experts.module, ExpertsView) for experts in found):
        model.set_experts_implementation(IMPLEMENTATION)
    for experts in found:
        module = model.get_submodule(experts.name)
        if isinstance(experts.module, ExpertsView):
            model.get_submodule(experts.name.rpartition(".")[0]).__class__ = ConvertedMoe
        else:
            module.config._experts_implementation = IMPLEMENTATION  # The call above skips configs that it cannot trace.
        module.megamoe, module.megamoe_chunked = layers[experts.name], chunked
        _release_weights(module, experts.parameter_names(), experts.device)
    for shared in (each.shared for each in taken if each.shared):
        model.set_submodule(shared.name, FusedAway().train(model.training))


def _meeting_device(model: Any, device: DeviceLike) -> torch.device | None:
    """NCCL would meet on the current GPU, which is number 0 on every rank that has only named its own to the model."""
    with suppress(ValueError, RuntimeError, TypeError, AttributeError):  # Those are reported once the ranks have met.
        if device is not None:
            return resolve_device(device)
        return next((weights.device for weights in model.parameters() if weights.is_cuda), None)
    return None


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
