"""The routed experts of published models."""

from typing import Any, NamedTuple

import torch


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
    "granite-1b": Model(1024, 512, 32, 8),
}


class Variant(NamedTuple):
    activation: str = "swiglu"
    activation_clamp: float | None = 10.0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    biases: bool = False

    def keywords(self, num_experts: int, hidden: int, intermediate: int, generator: torch.Generator) -> dict[str, Any]:
        """For `moe` and the reference, with random biases if there are any."""
        keywords = self._asdict()
        if keywords.pop("biases"):
            for name, rows in (("l1_bias", 2 * intermediate), ("l2_bias", hidden)):
                keywords[name] = torch.randn(num_experts, rows, device=generator.device, generator=generator).bfloat16()
        return keywords


# Other models take the defaults. Kimi K3's real caps are in its config; they do not affect the time.
VARIANTS = {
    "kimi-k3": Variant("situ", None, activation_alpha=4.0, activation_beta=25.0),
    "gpt-oss-120b": Variant("swiglu", 7.0, activation_alpha=1.702, activation_beta=1.0, biases=True),
}


def model_name(text: str) -> str:
    """Also accepts names as their makers write them, such as DeepSeek-V4-Pro."""
    name = text.lower().removeprefix("deepseek-")
    return {"qwen3-30b-a3b": "qwen3-30b", "granite": "granite-1b", "gpt-oss": "gpt-oss-120b"}.get(name, name)
