"""Tokens in E4M3."""

from typing import ClassVar

import torch

from megamoe._native import BLOCK_K, FEATURE_STEP, GROUP_K
from megamoe._runtime.checks import FLOATS, Pair, check_choice, check_tensor
from megamoe.formats.rounding import exponent_bytes, round_to_fp8
from megamoe.formats.token_type import TokenType


class Fp8Tokens(TokenType):
    name = "fp8"
    dtype = torch.float8_e4m3fn
    scale_formats: ClassVar = {"ue8m0": torch.int32, "fp32": torch.float32}

    @torch.no_grad()
    def quantize(self, x: torch.Tensor, x_sf_format: str) -> Pair:
        check_tensor("x", x, FLOATS, ("tokens", "H"), for_kernel=False)
        check_choice("x_sf_format", x_sf_format, list(self.scale_formats))
        width = x.shape[1]
        if width == 0 or width % FEATURE_STEP:
            raise ValueError(f"x has H = {width}; pad it to a positive multiple of {FEATURE_STEP}")
        padded = torch.nn.functional.pad(x, (0, FEATURE_STEP)) if width % BLOCK_K else x
        packs = x_sf_format == "ue8m0"
        values, scales = round_to_fp8(padded, GROUP_K if packs else BLOCK_K, powers_of_two=packs)
        return values[:, :width].contiguous(), exponent_bytes(scales).view(torch.int32) if packs else scales
