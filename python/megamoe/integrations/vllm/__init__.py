"""The plug-in that vLLM loads in each of its processes. See docs/engines.md.

vLLM has two MoE layers. `generic_layer` takes over the one that nearly every model uses, and `mega_layer` the one
that `--moe-backend deep_gemm_mega_moe` selects. This module imports nothing of vLLM.
"""

import functools

from megamoe.integrations._plugin import VLLM as settings

__all__ = ["SWITCH", "register", "take_over"]

SWITCH = settings.SWITCH


def register() -> None:
    """The entry point. It does nothing unless MEGAMOE_VLLM is 1, and vLLM may call it more than once."""
    if settings.is_on(SWITCH):
        take_over()


@functools.cache
def take_over() -> None:
    """From now on, the MoE layers that vLLM builds in this process run on megamoe."""
    from megamoe.integrations.vllm import interface

    if not settings.may_take_over(interface.first_change(), interface.installed_version(), interface.TESTED_VERSION):
        return

    from megamoe.integrations.vllm import generic_layer, mega_models, shared_expert, worker

    for part in (generic_layer, shared_expert, mega_models, worker):
        part.install()
