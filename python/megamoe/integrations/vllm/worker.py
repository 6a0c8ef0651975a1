"""What the plug-in adds to a worker: the line at start-up, and a check for failed calls around each step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.deep_gemm_mega_moe import DeepGemmMegaMoEExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

import megamoe
from megamoe.integrations._plugin import VLLM as settings
from megamoe.integrations.vllm import router
from megamoe.integrations.vllm.buffers import TRANSPORT, raise_if_failed, wanted_transport
from megamoe.integrations.vllm.encodings import TOKEN_SWITCHES
from megamoe.integrations.vllm.generic_layer import ServedMethod
from megamoe.integrations.vllm.mega_layer import MegaMoEExperts
from megamoe.integrations.vllm.refusals import logger, refuse


def _moe_layers(models: list[torch.nn.Module]) -> Iterator[tuple[str, str | None, bool]]:
    """Each one's name, its encoding if megamoe serves it, and whether its shared expert is fused."""
    layer: Any
    for layer in torch.nn.ModuleList(models).modules():
        if isinstance(layer, MegaMoEExperts):
            yield layer.prefix, layer.encoding, layer.has_fused_shared_experts
        elif isinstance(layer, DeepGemmMegaMoEExperts):
            yield layer.prefix, None, False
        elif isinstance(layer, RoutedExperts):
            experts = layer.quant_method.megamoe if isinstance(layer.quant_method, ServedMethod) else None
            yield layer.layer_name, experts.encoding if experts else None, bool(experts and experts.shared)


def report(config: Any, models: list[torch.nn.Module]) -> None:
    """It counts what was built, so it also catches a layer that went round the plug-in."""
    layers = list(_moe_layers(models))
    encodings = [encoding for _, encoding, _ in layers if encoding]
    holds_every_layer = config.parallel_config.pipeline_parallel_size == 1 and not config.is_mm_encoder_only
    if not layers and config.model_config.is_moe and holds_every_layer:
        refuse(type(models[0]).__name__, "its experts are in neither of vLLM's two MoE layers; drop any --moe-backend")
    if not settings.is_on(settings.FALLBACK):
        for name in (name for name, encoding, _ in layers if not encoding):
            refuse(name, "the model or another plug-in has chosen the layer's kernel")
    for switch in TOKEN_SWITCHES:
        if switch.is_on() and switch.on not in encodings:
            logger.warning("%s is 1, but megamoe serves no %s experts.", switch.variable, switch.title)
    if not encodings:
        logger.warning("%s is 1, but megamoe serves 0 of %d MoE layers.", settings.SWITCH, len(layers))
        return
    logger.info(
        "Serving the routed experts with megamoe %s in %d of %d MoE layers (%s), and the shared expert in %d.",
        megamoe.__version__,
        len(encodings),
        len(layers),
        ", ".join(sorted(set(encodings))),
        sum(fuses_shared for *_, fuses_shared in layers),
    )


def replace_routers(models: list[torch.nn.Module]) -> None:
    if settings.wants_own_router() and (total := len(list(_moe_layers(models)))):
        logger.info(settings.describe_routers(router.take_over(models), total))


def _checked(step: Callable[..., Any]) -> Callable[..., Any]:
    """A replayed graph runs no Python that could raise. Once vLLM has a step's tokens, it has waited for that step's
    calls, so the check of `get_output` sees a failure before anyone sees those tokens.
    """

    @functools.wraps(step)
    def checked_step(*arguments: object, **options: object) -> object:
        result = step(*arguments, **options)
        raise_if_failed()
        if isinstance(result, AsyncModelRunnerOutput):
            _check_after(result.__class__, "get_output")
        return result

    return checked_step


@functools.cache
def _check_after(kind: type, method: str) -> None:
    setattr(kind, method, _checked(getattr(kind, method)))


def _load_model(wrapper: Any, *arguments: object, **options: object) -> None:
    worker = wrapper.worker
    worker.load_model(*arguments, **options)
    draft = worker.get_draft_model()
    models = [worker.get_model(), *([] if draft is None else [draft])]
    report(worker.vllm_config, models)
    replace_routers(models)
    # Every executor, and an idle rank's dummy batch, goes through these.
    for method in ("execute_model", "sample_tokens"):
        _check_after(worker.model_runner.__class__, method)


def install() -> None:
    WorkerWrapperBase.load_model = _load_model  # The wrapper stands before any class of worker.

    # vLLM passes these variables on to Ray's workers, and hashes what the functions return into the key of its cache
    # of compiled graphs. A graph from a run without megamoe would call a shared expert that is now fused.
    envs.environment_variables[settings.SWITCH] = lambda: megamoe.__version__
    envs.environment_variables[settings.FALLBACK] = lambda: settings.is_on(settings.FALLBACK)
    envs.environment_variables.update({switch.variable: switch.is_on for switch in TOKEN_SWITCHES})
    envs.environment_variables[settings.ROUTER] = settings.wants_own_router
    envs.environment_variables[TRANSPORT] = wanted_transport
    envs.environment_variables[settings.TIMEOUT] = lambda: None
