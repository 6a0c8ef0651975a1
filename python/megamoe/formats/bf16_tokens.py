"""Tokens in BF16, as they are."""

from typing import ClassVar

import torch

from megamoe.formats.token_type import TokenType


class Bf16Tokens(TokenType):
    name = "bf16"
    dtype = torch.bfloat16
    scale_formats: ClassVar = {}

    def quantize(self, x: torch.Tensor, x_sf_format: str) -> torch.Tensor:
        return x.to(self.dtype)
