"""What megamoe cannot serve: saying so, and the reasons that hold for every layer of an engine."""

import functools
from typing import Any

import torch
from vllm.logger import init_logger

from megamoe._runtime.devices import resolve_device
from megamoe.integrations._plugin import VLLM as settings
from megamoe.integrations._plugin import UnsupportedError, as_unsupported
from megamoe.integrations.vllm.buffers import TRANSPORT, wanted_transport
from megamoe.transports import nvshmem, topology

logger = init_logger("vllm.megamoe")  # vLLM prints only the loggers below its own.


def refuse(subject: str, reason: object) -> None:
    """Raises, unless the user has allowed vLLM to serve the subject."""
    settings.require_fallback(subject, reason)
    logger.warning_once("megamoe leaves MoE layers to vLLM, as %s=1 allows: %s.", settings.FALLBACK, str(reason))


def check_engine(config: Any, group: torch.distributed.ProcessGroup | None) -> None:
    """Every rank of `group` must call."""
    parallel = config.parallel_config
    if config.lora_config is not None:
        raise UnsupportedError("LoRA is on, and megamoe adds no adapter to an expert; drop --enable-lora")
    if config.model_config is not None and config.model_config.dtype != torch.bfloat16:
        raise UnsupportedError(f"the model runs in {config.model_config.dtype}; add --dtype bfloat16")
    if parallel.enable_elastic_ep or parallel.enable_fault_tolerance:
        raise UnsupportedError(
            "ranks may join or leave, and megamoe's are fixed; drop --enable-elastic-ep and --enable-fault-tolerance"
        )
    if config.kernel_config.monokernel:
        raise UnsupportedError("vLLM's specialized decode kernels read the experts' weights too; drop --monokernel")
    with as_unsupported():
        device = resolve_device(config.device_config.device)
    if group is None or (transport := wanted_transport()) == "collective":
        return
    if (reason := _why_unmappable(group, device)) and transport == "symmetric":
        raise UnsupportedError(
            f"{reason}; keep the expert-parallel group on one node, with --pipeline-parallel-size between nodes, "
            f"or set {TRANSPORT} to nvshmem or collective"
        )
    if reason and device.type == "cuda" and (problem := nvshmem.why_no_relay()):
        raise UnsupportedError(problem)


@functools.lru_cache(maxsize=1)
def _why_unmappable(group: torch.distributed.ProcessGroup, device: torch.device) -> str | None:
    return topology.why_unmappable(topology.survey(group, device))
