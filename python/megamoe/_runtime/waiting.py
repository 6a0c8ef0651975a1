"""Waits for calls that may themselves be waiting for a peer, without losing Ctrl-C."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import torch

from megamoe import _native
from megamoe._runtime.devices import synchronize

# Every rank in this process: a wait for the device is a wait for all of their calls.
live_ranks: weakref.WeakSet[_native.Rank] = weakref.WeakSet()

_collected: dict[torch.device, list[Callable[[], object]]] = {}


@contextmanager
def cancelling(ranks: Iterable[_native.Rank]) -> Iterator[None]:
    """Within this block, a call of these ranks that has to wait long for a peer fails instead."""
    held = list(ranks)
    for rank in held:
        rank.cancel_waits(True)
    try:
        yield
    finally:
        for rank in held:
            rank.cancel_waits(False)


def interruptibly(wait: Callable[[], None]) -> None:
    """Runs a wait in native code on another thread, since Python handles signals only between its own steps."""
    if threading.current_thread() is not threading.main_thread() or not threading.main_thread().is_alive():
        return wait()  # No signal handler runs here, or the interpreter is ending and starts no more threads.
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            wait()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, name="megamoe wait", daemon=True).start()
    try:
        outcome.result()
    finally:
        if not outcome.done():
            with cancelling(live_ranks):
                outcome.exception()


def release_after_calls(release: Callable[[], object], device: torch.device) -> None:
    """For a buffer that was never destroyed: keeps `release`, and the memory that it holds, until the calls have ended.

    Waiting for a GPU ends any thread's graph capture. So where there may be one, that is left for `release_collected`.
    """
    _collected.setdefault(device, []).append(release)
    is_alone = threading.active_count() == 1 or not threading.main_thread().is_alive()
    with suppress(RuntimeError):  # An error means that the context is lost, and its calls with it.
        if device.type == "cpu" or (is_alone and not torch.cuda.is_current_stream_capturing()):
            release_collected(device)


def release_collected(device: torch.device) -> None:
    """For callers that wait for the device anyway."""
    if releases := _collected.pop(device, None):
        ends_on_an_exception = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
        with cancelling(live_ranks if ends_on_an_exception else []), suppress(RuntimeError):
            synchronize(device)
        for release in releases:
            release()


@atexit.register
def _release_all() -> None:
    for device in list(_collected):
        release_collected(device)
