"""The experts of published models."""

from typing import Any, NamedTuple

import torch

from megamoe import testing
from megamoe._call.activation import Activation
from megamoe.formats.table import widest_tokens
from megamoe.formats.token_type import TokenType
from megamoe.weights import transform_weights_for_mega_moe


class Model(NamedTuple):
    hidden: int
    intermediate_hidden: int
    num_experts: int
    num_topk: int


MODELS = {
    "v4-pro": Model(7168, 3072, 384, 6),
    "v4-flash": Model(4096, 2048, 256, 6),
    "v4.1-flash": Model(5120, 2304, 384, 6),
    "v3": Model(7168, 2048, 256, 8),
    "kimi-k3": Model(3584, 3072, 896, 16),
    "gpt-oss-120b": Model(2880, 2880, 128, 4),
    "qwen3-30b": Model(2048, 768, 128, 8),
    "qwen3-235b": Model(4096, 1536, 128, 8),
    "kimi-k2.5": Model(7168, 2048, 384, 8),
    "glm-5": Model(6144, 2048, 256, 8),
    "glm-4.7": Model(5120, 1536, 160, 8),
    "granite-1b": Model(1024, 512, 32, 8),
}


class Variant(NamedTuple):
    activation: str = "swiglu"
    activation_clamp: float | None = 10.0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    biases: bool = False

    @property
    def is_gated(self) -> bool:
        return Activation(self.activation).is_gated

    def keywords(self, num_experts: int, hidden: int, intermediate: int, generator: torch.Generator) -> dict[str, Any]:
        """For `moe` and the reference, with random biases if there are any."""
        keywords = self._asdict()
        if keywords.pop("biases"):
            for name, rows in (("l1_bias", (1 + self.is_gated) * intermediate), ("l2_bias", hidden)):
                keywords[name] = torch.randn(num_experts, rows, device=generator.device, generator=generator).bfloat16()
        return keywords


# Other models take the defaults. Kimi K3's real caps are in its config; they do not affect the time.
VARIANTS = {
    "kimi-k3": Variant("situ", None, activation_alpha=4.0, activation_beta=25.0),
    "gpt-oss-120b": Variant("swiglu", 7.0, activation_alpha=1.702, activation_beta=1.0, biases=True),
    **dict.fromkeys(("qwen3-235b", "kimi-k2.5", "glm-5", "glm-4.7"), Variant(activation_clamp=None)),
}


class Storage(NamedTuple):
    """The encodings of the routed experts and of the shared one, which has their size."""

    routed: str = "mxfp4"
    shared: str | None = None

    @property
    def encodings(self) -> list[str]:
        return [name for name in self if name]

    @property
    def token_type(self) -> TokenType:
        return widest_tokens(*self.encodings)

    def shared_keywords(
        self, hidden: int, intermediate: int, generator: torch.Generator, gated: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A random shared expert, if there is one: unpacked for the reference, and packed for `moe`."""
        if self.shared is None:
            return {}, {}
        names = "shared_l1_weights", "shared_l2_weights"
        stored = testing.random_experts(1, hidden, intermediate, generator, self.shared, gated)
        packed = transform_weights_for_mega_moe(*stored, encoding=self.shared, gated=gated)
        return dict(zip(names, stored, strict=True), shared_encoding=self.shared), dict(zip(names, packed, strict=True))


# Other models take the defaults.
STORAGE = {
    "v4-pro": Storage("mxfp4", "block_fp8"),
    "v4-flash": Storage("mxfp4", "block_fp8"),
    "v4.1-flash": Storage("mxfp4", "mxfp8"),
    "v3": Storage("block_fp8", "block_fp8"),
    "qwen3-30b": Storage("block_fp8"),
    "qwen3-235b": Storage("bf16"),
    "kimi-k2.5": Storage("int4", "bf16"),
    "glm-5": Storage("nvfp4", "nvfp4"),
    "glm-4.7": Storage("row_fp8", "row_fp8"),
    "granite-1b": Storage("bf16"),
}


def model_name(text: str) -> str:
    """Also accepts names as their makers write them, such as DeepSeek-V4-Pro."""
    name = text.lower().removeprefix("deepseek-")
    name = name.removesuffix("-a3b").removesuffix("-a22b")
    return {"granite": "granite-1b", "gpt-oss": "gpt-oss-120b"}.get(name, name)
