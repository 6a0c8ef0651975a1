"""An activation and its options. csrc/core/activation.h defines the functions."""

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from megamoe import _native
from megamoe._runtime.checks import check_choice

_KINDS = {
    "swiglu": _native.ActivationKind.SWIGLU,
    "swiglustep": _native.ActivationKind.SWIGLUSTEP,
    "situ": _native.ActivationKind.SITU,
    "geglu": _native.ActivationKind.GEGLU,
    "relu2": _native.ActivationKind.RELU2,
}
_WITHOUT_OPTIONS = ("geglu", "relu2")
ACTIVATIONS = tuple(_KINDS)
WITH_CLAMP = ("swiglu", "swiglustep")
_KEYWORDS = ("activation", "activation_clamp", "activation_alpha", "activation_beta")

# An option and its inverse must both be normal in FP32.
_LEAST, _MOST = 1e-30, 1e30


class Activation(NamedTuple):
    """Made from a public function's keywords, and passed on whole."""

    kind: str = "swiglu"
    clamp: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    fast_math: bool = True

    @staticmethod
    def of_keywords(keywords: Mapping[str, Any]) -> "Activation":
        return Activation(*(keywords[name] for name in _KEYWORDS))

    def keywords(self) -> dict[str, Any]:
        """Those that say which function it is, and so not `fast_math`."""
        return dict(zip(_KEYWORDS, self, strict=False))

    @property
    def is_gated(self) -> bool:
        """Raises if an option is wrong."""
        return self.native().is_gated

    def check(self) -> None:
        self.native()

    def native(self) -> _native.Activation:
        try:
            return _describe(*self)
        except TypeError:  # An option cannot be hashed, and its check says which.
            pass
        return _describe.__wrapped__(*self)


@functools.lru_cache(maxsize=256, typed=True)  # This is on the path of every call.
def _describe(kind: str, clamp: float | None, alpha: float, beta: float, fast_math: bool) -> _native.Activation:
    check_choice("activation", kind, ACTIVATIONS)
    if clamp is not None and not (isinstance(clamp, Real) and clamp > 0):
        raise ValueError(f"activation_clamp is {clamp!r}; use a positive number, or None for no clamp")
    limit = math.inf if clamp is None else float(clamp)
    _check_variant(kind, limit, alpha, beta)
    return _native.Activation(limit, bool(fast_math), _KINDS[kind], float(alpha), float(beta))


def _check_variant(activation: str, limit: float, alpha: float, beta: float) -> None:
    for name, value, neutral in (("activation_alpha", alpha, 1.0), ("activation_beta", beta, 0.0)):
        if not (isinstance(value, Real) and abs(value) <= _MOST):
            raise ValueError(f"{name} is {value!r}; use a number from {-_MOST:g} to {_MOST:g}")
        if activation == "swiglustep" and value != neutral:
            raise ValueError(f"{name} is {value!r}, but 'swiglustep' takes only a clamp; leave it at {neutral}")
        if activation in _WITHOUT_OPTIONS and value != neutral:
            raise ValueError(f"{name} is {value!r}, but {activation!r} has no options; leave it at {neutral}")
        if activation == "situ" and value < _LEAST and value != neutral:
            alternative = "" if neutral else ", or 0 to leave up alone"
            raise ValueError(
                f"{name} is {value!r}; with 'situ', use a positive cap of at least {_LEAST:g}{alternative}"
            )
    if activation in _WITHOUT_OPTIONS and limit != math.inf:
        raise ValueError(f"activation_clamp is {limit!r}, but {activation!r} has no clamp; use None")
    if activation == "situ" and limit != math.inf:
        raise ValueError(f"activation_clamp is {limit!r}, but 'situ' has alpha and beta for its caps; use None")
