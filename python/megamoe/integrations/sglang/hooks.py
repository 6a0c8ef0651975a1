"""Where the plug-in enters SGLang: as a model is built, once it has loaded, and in its Mega MoE route."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

import megamoe
from megamoe.integrations._plugin import SGLANG as settings
from megamoe.integrations._plugin import UnsupportedError
from megamoe.integrations.sglang import interface, router
from megamoe.integrations.sglang.experts import CAPACITY, Experts, raise_if_failed, served
from megamoe.integrations.sglang.refusals import check_engine, check_layer

logger = logging.getLogger("sglang.megamoe")

Original = Callable[..., Any]

# Of the route's arguments: what `Experts` knows from the layer, and hints that change no result.
_WITHOUT_EFFECT = {"hidden_size", "intermediate_size", "top_k", "buf", "min_reserved_num_sms"}


def _layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FusedMoE)}


def _build_model(original: Original, model_config: Any, load_config: Any, quant_config: object = None) -> Any:
    """It refuses before any weight is read."""
    model = original(model_config, load_config, quant_config)
    if not (layers := _layers(model)):
        return model
    group, reasons = get_parallel().moe_ep_group.cpu_group, set()
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    try:
        check_engine(load_format, group, next(model.parameters()).device)
    except UnsupportedError as reason:
        settings.require_fallback(type(model).__name__, reason)
        layers, reasons = {}, {str(reason)}
    for name, layer in layers.items():
        block = model.get_submodule(name.rpartition(".")[0])
        try:
            experts = Experts(layer, group)
            check_layer(block, layer)
        except UnsupportedError as reason:
            settings.require_fallback(name, reason)
            reasons.add(str(reason))
        else:
            experts.take_over(layer)
            block.mega_gate_supported = False  # That router writes into a buffer of DeepGEMM's.
    for each in sorted(reasons):
        logger.warning("megamoe leaves MoE layers to SGLang, as %s=1 allows: %s.", settings.FALLBACK, each)
    return model


def _report_and_allocate(model: torch.nn.Module) -> None:
    """SGLang sizes its KV cache next. This counts what was built, so it catches a loader that went round the hook."""
    layers, encodings = _layers(model), []
    for name, layer in layers.items():
        if experts := served(layer):
            experts.buffer(layer)
            encodings.append(experts.encoding)
        else:
            settings.require_fallback(name, "its loader has built the model in a way of its own; drop --load-format")
    if not encodings:
        logger.warning("%s is 1, but megamoe serves 0 of %d MoE layers.", settings.SWITCH, len(layers))
        return
    logger.info(
        "Serving the routed experts with megamoe %s in %d of %d MoE layers (%s).",
        megamoe.__version__,
        len(encodings),
        len(layers),
        ", ".join(sorted(set(encodings))),
    )
    if settings.wants_own_router():
        blocks = [model.get_submodule(name.rpartition(".")[0]) for name, layer in layers.items() if served(layer)]
        logger.info(settings.describe_routers(sum(map(router.take_over, blocks)), len(layers)))


def _is_ready(original: Original, experts: object) -> bool:
    return bool(served(experts) or original(experts))


def _should_use(original: Original, moe: Any, hidden_states: torch.Tensor) -> bool:
    """Past the capacity, SGLang would turn to a kernel that cannot read packed weights."""
    if not (should := bool(original(moe, hidden_states))) and served(moe.experts):
        raise RuntimeError(f"a rank has more tokens than {CAPACITY.name}={CAPACITY.get()}; raise that")
    return should


def _buffer_of_block(original: Original, moe: Any) -> object:
    return experts.buffer(moe.experts) if (experts := served(moe.experts)) else original(moe)


def _run(
    original: Original,
    experts: Any,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    **options: Any,
) -> Any:
    if (ours := served(experts)) is None:
        return original(experts, hidden_states, topk_ids, topk_weights, **options)
    count, load = options.pop("num_tokens"), options.pop("eplb_load_row", None)
    factor = options.pop("routed_scaling_factor", 1.0)
    expected = {"activation": "swiglu", "activation_clamp": experts.moe_runner_config.swiglu_limit}
    for name, value in options.items():
        if value and name not in _WITHOUT_EFFECT and value != expected.get(name):
            raise UnsupportedError(f"SGLang passed {name}, which megamoe would drop; unset {settings.SWITCH}")
    if topk_ids is None or topk_weights is None:  # An idle rank, which must still call.
        topk_ids, topk_weights = ours.buffer(experts).topk_idx, ours.buffer(experts).topk_weights
    weights = topk_weights[:count] if factor == 1.0 else topk_weights[:count].float() * factor
    return ours.run(experts, hidden_states[:count], topk_ids[:count], weights, load)


def register() -> None:
    around = {
        interface.BUILD_MODEL: _build_model,
        interface.IS_READY: _is_ready,
        interface.SHOULD_USE: _should_use,
        interface.BUFFER_OF_BLOCK: _buffer_of_block,
        interface.RUN: _run,
    }
    for target, hook in around.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.register(interface.ALLOCATE, _report_and_allocate, HookType.BEFORE)
    # SGLang then checks, as it reads its flags, that no batch can exceed the capacity.
    HookRegistry.register(interface.NEEDS_BUDGET, lambda *_, **__: True, HookType.REPLACE)
    # A replayed graph runs no Python that could raise. SGLang has waited for a step by the time it sends its tokens.
    HookRegistry.register(interface.STREAM_OUTPUT, lambda *_, **__: raise_if_failed(), HookType.BEFORE)
