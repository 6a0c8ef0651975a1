"""The numbers by which ranks tell layers apart."""

import hashlib

from megamoe._runtime.checks import check_range

_names: dict[int, str] = {}


def check_tag(tag: object) -> int:
    return check_range("tag", tag, -(2**63), 2**63 - 1)


def tag_for(name: str) -> int:
    """The same in every process, which `hash` is not."""
    tag = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 2
    _names[tag] = name
    return tag


def describe_tag(tag: int) -> str:
    return f"tag={tag} ({_names[tag]!r})" if tag in _names else f"tag={tag}"
