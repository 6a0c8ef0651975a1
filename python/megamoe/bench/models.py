"""The routed-expert shapes of published models."""

from typing import NamedTuple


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
    "qwen3-30b": Model(2048, 768, 128, 8),
    "granite-1b": Model(1024, 512, 32, 8),
}


def model_name(text: str) -> str:
    """Also accepts names as their makers write them, such as DeepSeek-V4-Pro."""
    name = text.lower().removeprefix("deepseek-")
    return {"qwen3-30b-a3b": "qwen3-30b", "granite": "granite-1b"}.get(name, name)
