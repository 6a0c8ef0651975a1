"""The plug-in that SGLang loads in each of its processes. See docs/engines.md. This module imports none of SGLang."""

import functools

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

    if not settings.may_take_over(interface.first_change(), interface.installed_version(), interface.TESTED_VERSION):
        return

    from megamoe.integrations.sglang import hooks

    hooks.register()
