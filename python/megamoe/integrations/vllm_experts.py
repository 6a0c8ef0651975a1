"""The vLLM plug-in's names, for programs that import them from here."""

from megamoe.integrations.vllm import take_over
from megamoe.integrations.vllm.interface import TESTED_VERSION
from megamoe.integrations.vllm.mega_layer import MegaMoEExperts

__all__ = ["TESTED_VERSION", "MegaMoEExperts", "take_over"]
