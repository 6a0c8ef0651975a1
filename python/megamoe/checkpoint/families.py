"""What a model's code fixes, and its config therefore leaves unsaid."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Family(NamedTuple):
    # A quantization config speaks of modules by name, so these matter where there are no tensors to look at.
    layer: str = "model.layers.{}.mlp"
    down: str = "down_proj"
    shared: str = "shared_experts"
    defaults: Mapping[str, Any] = {}  # of keys that its config may omit
    activation: str | None = None  # if its config names another
    interleaves_gates: bool = False  # in a fused first projection
    refusal: str | None = None  # why a layer of megamoe's is not one of this family's
    may_have_fp4_experts: bool = False  # under a quantization config that speaks only of FP8


_WEIGHS_INPUTS = (
    "whose routing weight multiplies an expert's input, where megamoe's multiplies its output; "
    "take the weights from read_experts, scale each token yourself, and pass topk_weights of 1"
)
_NORMALIZES = "which normalizes each expert's output before the sum, as megamoe cannot; run it on another kernel"

GPT_OSS = Family(activation="swigluoai", interleaves_gates=True)
_MIXTRAL = Family("model.layers.{}.block_sparse_moe", "w2")
_QWEN_WITH_VISION = Family("model.language_model.layers.{}.mlp", shared="shared_expert")
_CLAMPED = {"swiglu_limit": 10.0}
_DEEPSEEK_V4 = Family("layers.{}.ffn", "w2", defaults=_CLAMPED, may_have_fp4_experts=True)

# By the start of model_type. The first that fits counts.
_FAMILIES = {
    "deepseek_ref": _DEEPSEEK_V4,
    "deepseek_v4": _DEEPSEEK_V4,
    "ergo": Family(activation="relu2", refusal=_NORMALIZES),
    "gemma4": Family("model.language_model.layers.{}"),
    "glm5_next": Family(defaults=_CLAMPED),
    "gpt_oss": GPT_OSS,
    "granitemoe": _MIXTRAL,
    "hy_v4": Family(defaults=_CLAMPED),
    "kimi_k25": Family("language_model.model.layers.{}.mlp"),
    "kimi_k3": Family("language_model.model.layers.{}.block_sparse_moe", "w2"),
    "kimi_linear": _MIXTRAL,
    "llama4": Family(
        "language_model.model.layers.{}.feed_forward",
        shared="shared_expert",
        defaults={"n_shared_experts": 1},
        refusal=_WEIGHS_INPUTS,
    ),
    "minimax_m3": _MIXTRAL._replace(activation="swigluoai"),
    "minimax": _MIXTRAL,
    "mixtral": _MIXTRAL,
    "muse_spark": Family(refusal=_NORMALIZES),
    "nemotron_h": Family("backbone.layers.{}.mixer", defaults={"mlp_hidden_act": "relu2"}),
    "openai_privacy_filter": Family(activation="swigluoai"),
    "qwen3_5_moe": _QWEN_WITH_VISION,
    "qwen3_vl_moe": _QWEN_WITH_VISION,
    "qwen": Family(shared="shared_expert"),
    "step3p": Family("model.layers.{}.moe", shared="share_expert", activation="silu"),
}


def family_of(*model_types: object) -> Family:
    found = (family for each in model_types for start, family in _FAMILIES.items() if str(each).startswith(start))
    return next(found, Family())
