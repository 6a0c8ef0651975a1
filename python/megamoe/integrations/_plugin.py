"""What the engines' plug-ins share: their switches, their refusals, and the check of an engine's interface."""

import inspect
import os
import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from megamoe.transports.config import DEFAULT_TIMEOUT_S, check_timeout


class UnsupportedError(NotImplementedError):
    """The message is a reason, and then any flag that would avoid it."""


@contextmanager
def as_unsupported() -> Iterator[None]:
    """For megamoe's own checks of values that come from the model, which the user cannot correct."""
    try:
        yield
    except ValueError as error:
        raise UnsupportedError(str(error)) from error


def is_set(variable: str, purpose: str, by_default: bool = False) -> bool:
    """`purpose` is that of the setting which is not the default."""
    setting = os.environ.get(variable) or str(int(by_default))
    if setting not in ("0", "1"):
        raise ValueError(f"{variable} is {setting!r}; set it to {int(not by_default)} to {purpose}, or unset it")
    return setting == "1"


class Settings:
    """One plug-in's environment variables."""

    def __init__(self, engine: str) -> None:
        self.engine, self.SWITCH = engine, f"MEGAMOE_{engine.upper()}"
        self.FALLBACK, self.TIMEOUT = f"{self.SWITCH}_FALLBACK", f"{self.SWITCH}_TIMEOUT_S"
        self.ROUTER = f"{self.SWITCH}_ROUTER"

    def is_on(self, name: str) -> bool:
        purposes = {
            self.SWITCH: "serve experts with megamoe",
            self.FALLBACK: f"leave what megamoe cannot serve to {self.engine}",
        }
        return is_set(name, purposes[name])

    def wants_own_router(self) -> bool:
        return is_set(self.ROUTER, f"leave the routers to {self.engine}", by_default=True)

    def describe_routers(self, replaced: int, total: int) -> str:
        remedy = f"{self.ROUTER}=0 leaves all to {self.engine}"
        return f"megamoe routes the tokens in {replaced} of {total} MoE layers. {remedy}."

    def timeout_s(self) -> float:
        setting = os.environ.get(self.TIMEOUT)
        try:
            seconds = float(setting or DEFAULT_TIMEOUT_S)
            check_timeout(seconds)
        except ValueError:
            raise ValueError(
                f"{self.TIMEOUT} is {setting!r}; set it to a positive number of seconds, such as 60, or unset it"
            ) from None
        return seconds

    def require_fallback(self, subject: str, reason: object) -> None:
        """Raises, unless the user has allowed the engine to serve the subject."""
        if not self.is_on(self.FALLBACK):
            raise UnsupportedError(
                f"megamoe cannot serve {subject}: {reason}. To leave such layers to {self.engine}, "
                f"set {self.FALLBACK}=1; to leave all of them, unset {self.SWITCH}"
            ) from None

    def may_take_over(self, change: str | None, installed: str, tested: str) -> bool:
        """`change` is how the engine's interface differs from that of the `tested` version, if it does."""
        self.timeout_s()  # A bad value should not wait for the weights to load.
        self.wants_own_router()
        falls_back = self.is_on(self.FALLBACK)
        if change:
            problem = f"megamoe cannot serve this {self.engine}: {change}; install {self.engine.lower()}=={tested}"
            if not falls_back:
                raise RuntimeError(f"{problem}, or set {self.FALLBACK}=1 to leave every MoE layer to {self.engine}")
            warnings.warn(f"{problem}. It serves no MoE layer, as {self.FALLBACK}=1 allows", stacklevel=2)
        elif installed.partition("+")[0] != tested:
            warnings.warn(f"megamoe's plug-in is tested with {self.engine} {tested}, not {installed}", stacklevel=2)
        return not change

    def with_remedy(self, failure: Exception) -> str:
        return f"{failure}. In {self.engine}, that takes a restart of the engine, and timeout_s is {self.TIMEOUT}"


VLLM, SGLANG = Settings("vLLM"), Settings("SGLang")


def changed_arguments(listings: dict[str, str], version: str) -> str | None:
    """The first function or dataclass whose arguments are not those listed for it, in order, and how they differ.

    A new one counts too: it may alter the experts' arithmetic, which megamoe would ignore.
    """
    for name, listing in listings.items():
        try:
            found = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            return f"version {version} has no {name} ({error})"
        if found != (expected := listing.split()):
            changed = sorted(set(found) ^ set(expected)) or "their order"
            return f"in version {version}, the arguments of {name} differ in {changed}"
    return None
