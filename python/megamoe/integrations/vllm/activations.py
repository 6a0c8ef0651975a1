"""vLLM's three ways to state an activation."""

from typing import Any

from megamoe._call.activation import Activation
from megamoe.integrations._plugin import UnsupportedError, as_unsupported


def _checked(activation: Activation) -> Activation:
    with as_unsupported():
        activation.check()
    return activation


# The generic layer's names, with the values that vLLM uses where the model gives none.
_DEFAULTS = {
    "silu": Activation(),
    "swigluoai": Activation("swiglu", 7.0, 1.702, 1.0),
    "swigluoai_uninterleave": Activation(),
    "swiglustep": Activation("swiglustep", 7.0),
    "gelu_tanh": Activation("geglu"),
    "relu2_no_mul": Activation("relu2"),
}


def of_generic_layer(moe_config: Any) -> Activation:
    name = moe_config.activation.value
    if name == "situ":
        caps = moe_config.activation_situ_beta or 1.0, max(moe_config.activation_situ_linear_beta or 0.0, 0.0)
        return _checked(Activation("situ", None, *caps))
    if name not in _DEFAULTS:
        raise UnsupportedError(f"its activation is {name}, and megamoe has {', '.join(_DEFAULTS)} and situ")
    given = {"clamp": moe_config.swiglu_limit, "alpha": moe_config.swiglu_alpha, "beta": moe_config.swiglu_beta}
    return _checked(_DEFAULTS[name]._replace(**{key: value for key, value in given.items() if value is not None}))


def interleaves_rows(moe_config: Any) -> bool:
    """Whether gate and up rows alternate, as in gpt-oss."""
    return bool(moe_config.activation.value == "swigluoai")


def of_mega_layer(activation: Any) -> Activation:
    return _checked(Activation(activation.name, activation.clamp, activation.alpha, activation.beta))


def of_module(module: Any) -> Activation | None:
    """Of a dense MLP's `act_fn`, if megamoe has it."""
    match type(module).__name__:
        case "SiluAndMul":
            return Activation()
        case "SiluAndMulWithClamp":
            return Activation("swiglu", module.swiglu_limit, module.alpha, module.beta)
        case "SwigluStepAndMul":
            return Activation("swiglustep", module.limit)
    return None
