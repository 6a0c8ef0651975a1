"""The plug-in's environment variables."""

import os

from megamoe.transports.config import DEFAULT_TIMEOUT_S, check_timeout

SWITCH = "MEGAMOE_VLLM"
FALLBACK = "MEGAMOE_VLLM_FALLBACK"
TIMEOUT = "MEGAMOE_VLLM_TIMEOUT_S"

_PURPOSES = {SWITCH: "serve experts with megamoe", FALLBACK: "leave what megamoe cannot serve to vLLM"}


def is_on(name: str) -> bool:
    setting = os.environ.get(name) or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"{name} is {setting!r}; set it to 1 to {_PURPOSES[name]}, or unset it")
    return setting == "1"


def timeout_s() -> float:
    setting = os.environ.get(TIMEOUT)
    try:
        seconds = float(setting or DEFAULT_TIMEOUT_S)
        check_timeout(seconds)
    except ValueError:
        raise ValueError(
            f"{TIMEOUT} is {setting!r}; set it to a positive number of seconds, such as 60, or unset it"
        ) from None
    return seconds
