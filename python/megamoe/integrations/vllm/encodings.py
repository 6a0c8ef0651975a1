"""How vLLM holds each encoding that megamoe reads. To serve another, add its row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from megamoe._native import GROUP_K
from megamoe._runtime.checks import Stored as Tensors
from megamoe.formats.packed import WeightShape
from megamoe.formats.packing import Packing
from megamoe.formats.table import tokens_for
from megamoe.formats.token_type import TokenType
from megamoe.integrations._plugin import UnsupportedError, is_set
from megamoe.integrations.vllm.integers import Integers, of_awq, of_compressed_tensors, of_gptq


class TokenSwitch(NamedTuple):
    """A setting that chooses between two encodings of the same stored weights."""

    variable: str
    title: str
    off: str
    on: str

    def is_on(self) -> bool:
        return is_set(self.variable, f"run {self.title} experts on {tokens_for(Packing(self.on)).name.upper()} tokens")


_MXFP4_BF16 = TokenSwitch("MEGAMOE_VLLM_MXFP4_BF16", "MXFP4", "mxfp4", "mxfp4_bf16")
TOKEN_SWITCHES = (
    _MXFP4_BF16,
    # On FP8 tokens, these two are further from vLLM's own back ends than those are from each other.
    TokenSwitch("MEGAMOE_VLLM_MXFP8_FP8", "MXFP8", "mxfp8_bf16", "mxfp8"),
    TokenSwitch("MEGAMOE_VLLM_ROW_FP8_FP8", "FP8-by-row", "row_fp8_bf16", "row_fp8"),
)


class Encoding(NamedTuple):
    name: str  # megamoe's
    # vLLM's quantization methods that load it, each with the parameters of a projection, in the order of megamoe's.
    methods: dict[str, tuple[str, ...]]
    mega_format: str | None = None  # the `weight_format` of vLLM's Mega MoE layer
    block_size: tuple[int, int] | None = None  # what a method's `weight_block_size` must be
    as_megamoes: Callable[[Tensors], Tensors] = tuple  # from those parameters
    # Both take the method, and raise UnsupportedError on settings that the parameters do not show.
    check: Callable[[Any], None] = lambda method: None
    integers: Callable[[Any], Integers] | None = None


def _by_row(values: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """vLLM has a value for each row, for the gates and the ups, or for the whole projection."""
    values = values.reshape(len(codes), -1)
    return values.repeat_interleave(codes.shape[1] // values.shape[1], 1)


def _check_nvfp4(method: Any) -> None:
    if form := getattr(getattr(method, "quant_config", None), "weight_scale_encoding", None):
        raise UnsupportedError(f"its scales are compressed as {form!r}; serve a checkpoint with plain NVFP4 scales")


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
    Encoding("bf16", methods={"UnquantizedFusedMoEMethod": ("weight",), "UnquantizedLinearMethod": ("weight",)}),
    Encoding(
        "row_fp8",
        methods=dict.fromkeys(
            ("Fp8MoEMethod", "ModelOptFp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod"), ("weight", "weight_scale")
        ),
        as_megamoes=lambda parts: (parts[0], _by_row(parts[1], parts[0])[..., None]),
    ),
    Encoding(
        "mxfp8",
        methods=dict.fromkeys(
            ("ModelOptMxFp8FusedMoE", "CompressedTensorsW8A8Mxfp8MoEMethod"), ("weight", "weight_scale")
        ),
        block_size=(1, GROUP_K),
    ),
    Encoding(
        "nvfp4",
        methods={"ModelOptNvFp4FusedMoE": ("weight", "weight_scale", "weight_scale_2")},
        as_megamoes=lambda parts: (*parts[:2], _by_row(parts[2], parts[0])),
        check=_check_nvfp4,
    ),
    Encoding(
        "nvfp4",
        methods={"CompressedTensorsW4A4Nvfp4MoEMethod": ("weight_packed", "weight_scale", "weight_global_scale")},
        as_megamoes=lambda parts: (*parts[:2], 1 / _by_row(parts[2], parts[0])),
    ),
    Encoding(
        "int4",
        methods={"CompressedTensorsWNA16MoEMethod": ("weight_packed", "weight_scale", "weight_zero_point")},
        integers=of_compressed_tensors,
    ),
    Encoding("int4", methods={"AutoAWQMoEMethod": ("qweight", "scales", "qzeros")}, integers=of_awq),
    Encoding("int4", methods={"AutoGPTQMoEMethod": ("qweight", "scales")}, integers=of_gptq),
)


class Stored(NamedTuple):
    """How one module of vLLM holds its weights."""

    encoding: Encoding
    parameters: tuple[str, ...]
    integers: Integers | None = None

    @property
    def tokens(self) -> TokenType:
        return tokens_for(Packing(self.encoding.name))

    def packing(self, k: int) -> Packing:
        return self.integers.packing(k) if self.integers else Packing(self.encoding.name)

    def read(self, parameters: Tensors, shape: WeightShape) -> Tensors:
        return self.integers.read(parameters, shape) if self.integers else self.encoding.as_megamoes(parameters)


def stored_by(method: Any) -> Stored:
    name, block_size = type(method).__name__, tuple(getattr(method, "weight_block_size", None) or ()) or None
    for encoding in ENCODINGS:
        if name in encoding.methods and block_size == encoding.block_size:
            encoding.check(method)
            parameters, integers = encoding.methods[name], encoding.integers(method) if encoding.integers else None
            if integers and integers.scheme.is_symmetric:
                parameters = parameters[:2]
            return Stored(encoding._replace(name=_as_asked_for(encoding.name)), parameters, integers)
    blocks = f"blocks of {list(block_size)}" if block_size else "no blocks of scales"
    raise UnsupportedError(
        f"vLLM loads its experts with {name} ({blocks}), which megamoe does not read; "
        "serve a checkpoint in one of the forms that docs/engines.md lists"
    )


def _as_asked_for(name: str) -> str:
    for switch in TOKEN_SWITCHES:
        if name in (switch.off, switch.on):
            return switch.on if switch.is_on() else switch.off
    return name


def stored_in_linear(linear: Any) -> Stored:
    method = linear.quant_method
    return stored_by(linear.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method)


def encoding_of_mega_format(name: str) -> Encoding:
    for encoding in ENCODINGS:
        if encoding.mega_format == name:
            if _as_asked_for(encoding.name) != encoding.name:
                raise UnsupportedError(
                    f"{_MXFP4_BF16.variable} is for vLLM's other layer; drop --moe-backend deep_gemm_mega_moe"
                )
            return encoding
    raise UnsupportedError(f"it has {name} experts; drop --moe-backend deep_gemm_mega_moe")
