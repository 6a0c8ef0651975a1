"""Refuses the options of the original interfaces that would change a result."""

from collections.abc import Collection, Mapping


def require(name: str, value: object, *supported: object) -> None:
    value = tuple(value) if isinstance(value, list) else value
    # `in` would compare a tensor element by element.
    if not any(isinstance(value, (type(choice), int, float)) and value == choice for choice in supported):
        shown = repr(value) if len(repr(value)) < 60 else f"a {type(value).__name__}"
        raise NotImplementedError(
            f"{name} is {shown}, which megamoe does not support; use {' or '.join(map(repr, supported))}"
        )


def require_neutral(
    function: str, options: Mapping[str, object], hints: Collection[str] = (), /, **neutral: object
) -> None:
    """For keywords that a signature leaves out, since engines take one that is listed for one that works.

    `hints` only tune the original's speed, so they may have any value.
    """
    for name, value in options.items():
        if name in hints:
            continue
        if name not in neutral:
            raise TypeError(f"{function} got {name}, which megamoe does not support; leave it out")
        require(name, value, neutral[name])
