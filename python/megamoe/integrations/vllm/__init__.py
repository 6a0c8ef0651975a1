"""The plug-in that vLLM loads in each of its processes. See docs/engines.md.

vLLM has two MoE layers. `generic_layer` takes over the one that nearly every model uses, and `mega_layer` the one
that `--moe-backend deep_gemm_mega_moe` selects. This module imports nothing of vLLM.
"""

import functools
import warnings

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

    settings.timeout_s()  # A bad value should not wait for the weights to load.
    falls_back = settings.is_on(settings.FALLBACK)
    if change := interface.first_change():
        problem = f"megamoe cannot serve this vLLM: {change}; install vllm=={interface.TESTED_VERSION}"
        if not falls_back:
            raise RuntimeError(f"{problem}, or set {settings.FALLBACK}=1 to leave every MoE layer to vLLM")
        warnings.warn(f"{problem}. It serves no MoE layer, as {settings.FALLBACK}=1 allows", stacklevel=2)
        return
    interface.warn_if_untested()

    from megamoe.integrations.vllm import generic_layer, mega_models, shared_expert, worker

    for part in (generic_layer, shared_expert, mega_models, worker):
        part.install()
