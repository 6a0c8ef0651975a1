"""How vLLM holds each encoding that megamoe reads. To serve another, add its row."""

from typing import Any, NamedTuple

from megamoe.integrations.vllm.errors import UnsupportedError


class Encoding(NamedTuple):
    name: str  # megamoe's
    # vLLM's quantization methods that load it, each with the parameters of a projection, in the order of megamoe's.
    methods: dict[str, tuple[str, ...]]
    mega_format: str  # the `weight_format` of vLLM's Mega MoE layer
    block_size: tuple[int, int] | None = None  # what a method's `weight_block_size` must be


ENCODINGS = (
    Encoding(
        "mxfp4",
        methods={
            "Mxfp4MoEMethod": ("weight", "weight_scale"),
            "GptOssMxfp4MoEMethod": ("weight", "weight_scale"),
            "MarlinMxfp4MoEMethod": ("weight", "weight_scale"),  # DeepSeek V4.1's, on Hopper
            "CompressedTensorsW4A4Mxfp4MoEMethod": ("weight_packed", "weight_scale"),
            "CompressedTensorsW4A8Mxfp4MoEMethod": ("weight_packed", "weight_scale"),
        },
        mega_format="mxfp4",
    ),
    Encoding(
        "block_fp8",
        methods={
            "Fp8MoEMethod": ("weight", "weight_scale_inv"),
            "Fp8LinearMethod": ("weight", "weight_scale_inv"),
            "CompressedTensorsW8A8Fp8MoEMethod": ("weight", "weight_scale"),
            "CompressedTensorsW8A8Fp8": ("weight", "weight_scale"),
        },
        mega_format="fp8_block_sm90",
        block_size=(128, 128),
    ),
)

_READABLE = f"megamoe reads {' and '.join(encoding.name for encoding in ENCODINGS)}; serve such a checkpoint"


class Stored(NamedTuple):
    """How one module of vLLM holds its weights."""

    encoding: Encoding
    parameters: tuple[str, ...]


def stored_by(method: Any) -> Stored:
    name, block_size = type(method).__name__, tuple(getattr(method, "weight_block_size", None) or ()) or None
    for encoding in ENCODINGS:
        if name in encoding.methods and block_size == encoding.block_size:
            return Stored(encoding, encoding.methods[name])
    blocks = f"blocks of {list(block_size)}" if block_size else "no blocks of scales"
    raise UnsupportedError(f"vLLM loads its experts with {name} ({blocks}), and {_READABLE}")


def stored_in_linear(linear: Any) -> Stored:
    method = linear.quant_method
    return stored_by(linear.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method)


def encoding_of_mega_format(name: str) -> Encoding:
    for encoding in ENCODINGS:
        if encoding.mega_format == name:
            return encoding
    raise UnsupportedError(f"it has {name} experts, and {_READABLE}")
