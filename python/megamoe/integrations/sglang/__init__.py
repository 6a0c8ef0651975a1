"""The plug-in that SGLang loads in each of its processes. See docs/engines.md. This module imports none of SGLang."""

import functools
import warnings

from megamoe.integrations._plugin import SGLANG as settings

__all__ = ["register"]


def register() -> None:
    """The entry point. It does nothing unless MEGAMOE_SGLANG is 1."""
    try:
        if settings.is_on(settings.SWITCH):
            _take_over()
    except Exception as error:
        # SGLang would log an Exception, and then serve without megamoe.
        raise SystemExit(f"megamoe's plug-in for SGLang: {error}") from error


@functools.cache
def _take_over() -> None:
    from megamoe.integrations.sglang import interface

    settings.timeout_s()  # A bad value should not wait for the weights to load.
    falls_back = settings.is_on(settings.FALLBACK)
    if change := interface.first_change():
        problem = f"megamoe cannot serve this SGLang: {change}; install sglang=={interface.TESTED_VERSION}"
        if not falls_back:
            raise RuntimeError(f"{problem}, or set {settings.FALLBACK}=1 to leave every MoE layer to SGLang")
        warnings.warn(f"{problem}. It serves no MoE layer, as {settings.FALLBACK}=1 allows", stacklevel=2)
        return
    interface.warn_if_untested()

    from megamoe.integrations.sglang import hooks

    hooks.register()
