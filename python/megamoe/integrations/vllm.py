"""The entry point that vLLM calls in each of its processes. See docs/engines.md."""

import os

SWITCH = "MEGAMOE_VLLM"


def register() -> None:
    """Does nothing unless MEGAMOE_VLLM is 1. vLLM may call it more than once."""
    setting = os.environ.get(SWITCH) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{SWITCH} is {setting!r}; set it to 1 to serve experts with megamoe, or unset it")
    if setting == "1":
        from megamoe.integrations.vllm_experts import take_over

        take_over()
