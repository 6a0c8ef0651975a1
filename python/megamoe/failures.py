"""The error for a call that failed on the device."""

from megamoe import _native
from megamoe._native import Cause

START_AGAIN = "destroy this buffer and create another on every rank"


class CallFailedError(RuntimeError):
    """A call gave up a wait on the device. Its output is NaN, and its buffer can no longer be used."""


def explain(rank: int, timeout_s: float, cause: Cause, failure: _native.Failure) -> CallFailedError:
    waiting = f"waiting for the {failure.wait} of rank {failure.peer}: expected {failure.expected}, saw {failure.seen}"
    messages = {
        Cause.TIMEOUT: (
            f"ran out of time (timeout_s={timeout_s:g}) {waiting}. "
            f"Check that rank {failure.peer} is alive and makes the same calls in the same order, or raise timeout_s"
        ),
        Cause.OTHER_KIND_OF_CALL: (
            f"met another kind of call while {waiting}. Every rank must make the same calls in the same order"
        ),
        Cause.PEER_GAVE_UP: (
            f"heard that rank {failure.quitter} had given up, while {waiting}. "
            f"The error on rank {failure.quitter} has the cause"
        ),
        Cause.CANCELLED: f"was interrupted while {waiting}. The call cannot be resumed",
        Cause.OVERLAP: (
            "began a call while another was running on the same buffer. "
            "Make one stream wait for the other, or give each stream its own buffer"
        ),
    }
    return CallFailedError(f"rank {rank} {messages[cause]}; {START_AGAIN}")
