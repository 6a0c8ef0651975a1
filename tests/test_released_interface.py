"""Programs written against a release keep working: its names, arguments, defaults and flags are all still there."""

import json
from pathlib import Path

import pytest
from interface import describe

RELEASED = json.loads((Path(__file__).parent / "data/interface-0.4.1.json").read_text())["interface"]


def by_kind(words):
    split = words.index("*") if "*" in words else len(words)
    return words[:split], set(words[split + 1 :])


def accepts_every_call(new, old):
    (new_positional, new_keywords), (old_positional, old_keywords) = by_kind(new), by_kind(old)
    later = set(new_positional[len(old_positional) :]) | new_keywords
    return (
        len(new_positional) >= len(old_positional)
        and all(was in (now, now.partition("=")[0]) for now, was in zip(new_positional, old_positional, strict=False))
        and old_keywords <= later
        and all("=" in word or word.startswith("*") for word in later - old_keywords)
    )


def test_nothing_released_has_changed():
    current = describe()
    assert not RELEASED.keys() - current.keys()
    assert {name: current[name] for name, old in RELEASED.items() if not accepts_every_call(current[name], old)} == {}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a b=1 d=3 * c=2 e=4", True),
        ("a b=1 c=2", True),
        ("a=0 b=1 * c=2", True),
        ("a b * c=2", False),
        ("a d=3 b=1 * c=2", False),
        ("a b=2 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 e", False),
    ],
)
def test_what_counts_as_a_change(new, is_compatible):
    assert accepts_every_call(new.split(), ["a", "b=1", "*", "c=2"]) == is_compatible
