"""A layer's activation, from the config. The weights do not say which they were trained with, and any would run."""

from numbers import Real

from megamoe._call.activation import ACTIVATIONS, WITH_CLAMP, Activation
from megamoe.checkpoint.config import Config, Entry, words_of
from megamoe.checkpoint.families import Family
from megamoe.checkpoint.folder import CheckpointError

_NAMES = ("mlp_hidden_act", "hidden_act", "hidden_activation")
_KINDS = {
    **dict.fromkeys(("silu", "swish", "swiglu", "swigluoai"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_tanh"), "geglu"),
    "situ": "situ",
    "relu2": "relu2",
}
# The families that have these clamp the gate after its SiLU.
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")
_SHARED_LIMITS_BY_LAYER = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
_SITU_CAPS = ("activation_situ_beta", "activation_situ_linear_beta")
_OAI_LIMIT, _OAI_OPTIONS = 7.0, {"swiglu_alpha": 1.702, "swiglu_beta": 1.0}
_OF_THE_RESIDUAL = ("mlp_alpha_factor", "mlp_beta_factor")
_UNDERSTOOD = {*_OF_THE_RESIDUAL, *_NAMES, *_LIMITS_BY_LAYER, *_SHARED_LIMITS_BY_LAYER, *_SITU_CAPS, "swiglu_limit"}

# Configs have hundreds of keys, and new ones each month. These words tell which of them bear on an expert's arithmetic.
_OF_ACTIVATIONS = words_of("swiglu geglu glu situ silu gelu relu act activation")
_OF_EXPERTS = words_of("expert experts moe mlp ffn")
_OF_CLAMPS = words_of("cap softcap softcapping clamp clip limit limits")
_OF_FACTORS = words_of("alpha beta multiplier multipliers scale output zero")
_OF_OTHER_PARTS = words_of("router routing loss dropout capacity attn attention mamba linear projector vision audio")
_OF_SIZES = words_of("size dim dense")
_OF_A_GATE = words_of("gate gating")  # It may be the router, which has no clamp.


def activation_of(config: Config, layer: int | None, family: Family, is_shared: bool = False) -> Activation:
    named = Entry("", family.activation) if family.activation else config.entry(_NAMES, layer) or Entry("", "silu")
    if (kind := _KINDS.get(str(named.value))) is None:
        raise _unreadable(config, f"the activation {named.value!r}")
    understood = _UNDERSTOOD | (set(_OAI_OPTIONS) if named.value == "swigluoai" else set())
    for key, value in config.of_layer(layer).items():
        if key not in understood and _is_set(key, value) and _bears_on_experts(key):
            raise _unreadable(config, str(Entry(key, value)))
    activation = _with_options(config, layer, family, kind, is_shared)
    try:
        activation.check()
    except ValueError as error:
        raise _unreadable(config, f"options that do not fit {named.value!r} ({error})") from None
    return activation


def with_kind(config: Config, layer: int | None, family: Family, kind: str, is_shared: bool) -> Activation:
    """For a caller who names the kind, and so answers for any key that we do not know."""
    stated = _with_options(config, layer, family, kind, is_shared)
    return stated._replace(kind=kind) if kind in ("situ", *WITH_CLAMP) else Activation(kind)


def _with_options(config: Config, layer: int | None, family: Family, kind: str, is_shared: bool) -> Activation:
    """This kind of activation, with the options that the config has for it."""

    def option(*keys: str) -> float | None:
        entry = config.entry(keys, layer)
        if entry is not None and (isinstance(entry.value, bool) or not isinstance(entry.value, Real)):
            raise config.error(entry, "where a number belongs; correct it")
        return None if entry is None else float(entry.value)

    limit = option("swiglu_limit") or None
    if kind == "situ":
        return Activation(kind, limit, option(_SITU_CAPS[0]) or 1.0, option(_SITU_CAPS[1]) or 0.0)
    if late_limit := option(*(_SHARED_LIMITS_BY_LAYER if is_shared else _LIMITS_BY_LAYER)):
        if limit:
            raise _unreadable(config, "both swiglu_limit and a limit for each layer")
        return Activation("swiglustep" if kind == "swiglu" else kind, late_limit)
    if kind == "swiglu" and "swigluoai" in (family.activation, config.values.get("hidden_act")):
        alpha, beta = (usual if (found := option(key)) is None else found for key, usual in _OAI_OPTIONS.items())
        return Activation(kind, limit or _OAI_LIMIT, alpha, beta)
    return Activation(kind, limit)


def _is_set(key: str, value: object) -> bool:
    neutral = (0, None, 1) if words_of(key) & {"multiplier", "multipliers", "scale"} else (0, None)
    return any(each is True or each not in neutral for each in (value if isinstance(value, list) else [value]))


def _bears_on_experts(key: str) -> bool:
    words = words_of(key)
    if words & _OF_SIZES:
        return False
    if "swiglu" in words or (words & _OF_EXPERTS and "input" in words):
        return True
    if words & _OF_OTHER_PARTS:
        return False
    if words & _OF_CLAMPS and words & (_OF_EXPERTS | _OF_A_GATE):
        return True
    # The caller puts a factor on all routed experts into the routing weights.
    has_factor = words & _OF_EXPERTS and words & _OF_FACTORS and "routed" not in words
    return not words & _OF_A_GATE and bool(words & _OF_ACTIVATIONS or has_factor)


def _unreadable(config: Config, found: str) -> CheckpointError:
    return CheckpointError(
        f"{config.file} has {found}, which megamoe cannot read; "
        f"if the routed experts use one of {ACTIVATIONS}, pass it as activation, with its options"
    )
