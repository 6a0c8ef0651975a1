"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}, which this part of megamoe needs; run pip install '.[{extra}]' in megamoe's folder",
            name=error.name,
        ) from error
