"""The error for a call that failed on the device."""

from megamoe import _native
from megamoe._native import Cause
from megamoe._runtime.tags import describe_tag

START_AGAIN = "destroy this buffer and create another on every rank"
OWN_STATE = (
    "Each rank must keep its own: torch.distributed.checkpoint takes plain tensors to be the same on all ranks, "
    "so save and load megamoe.sharded_state_dict(model) with it"
)


class CallFailedError(RuntimeError):
    """A call gave up a wait, or its ranks disagreed. Its output is NaN, and its buffer can no longer be used."""


def explain(
    rank: int, timeout_s: float, cause: Cause, failure: _native.Failure, disagreement: _native.Disagreement
) -> CallFailedError:
    if cause == Cause.DISAGREEMENT:
        what = describe_disagreement(disagreement.peer, disagreement.first, disagreement.theirs)
        return CallFailedError(f"rank {rank} {what}; {START_AGAIN}")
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
            f"heard that rank {failure.aborted_rank} had given up, while {waiting}. "
            f"The error on rank {failure.aborted_rank} has the cause"
        ),
        Cause.CANCELLED: f"was interrupted while {waiting}. The call cannot be resumed",
        Cause.OVERLAP: (
            "began a call while another was running on the same buffer. "
            "Make one stream wait for the other, or give each stream its own buffer"
        ),
        Cause.HOST_ERROR: "left a call halfway, because it could not start its threads. Lower num_sms",
    }
    return CallFailedError(f"rank {rank} {messages[cause]}; {START_AGAIN}")


def describe_disagreement(peer: int, first: _native.Identity, theirs: _native.Identity) -> str:
    """`first` is rank 0's identity, and `theirs` the peer's."""
    for owner, experts in ((0, first.experts), (peer, theirs.experts)):
        if experts == _native.INVALID_PLACEMENT:
            return (
                f"found that the layer's placement on rank {owner} leaves out an expert, or names one that it does "
                "not have. Load the layer's state before calling it"
            )
        if experts == _native.OTHER_RANKS_EXPERTS:
            return f"found that the layer on rank {owner} holds another rank's state, by its slots. {OWN_STATE}"
    if theirs.tag != first.tag:
        difference = f"rank {peer} called with {describe_tag(theirs.tag)} and rank 0 with {describe_tag(first.tag)}"
    elif theirs.is_other_layer(first):
        return (
            f"found that rank {peer} called MegaMoE number {theirs.ordinal} of those made on the buffer, and rank 0 "
            f"number {first.ordinal}. Make and call the layers in the same order on every rank, or give each a tag"
        )
    elif theirs.token_type != first.token_type:
        names = {facts.id: name.upper() for name, facts in _native.TOKEN_TYPES.items()}
        difference = (
            f"the weights on rank {peer} take {names[theirs.token_type]} tokens, "
            f"and those on rank 0 {names[first.token_type]}"
        )
    else:
        return f"found that the layer's placement differs between rank {peer} and rank 0. Use the same on every rank"
    return f"found that {difference}. Every rank must call the same layers in the same order"
