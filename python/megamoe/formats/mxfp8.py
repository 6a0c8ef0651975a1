"""MXFP8: E4M3 codes with a power-of-two scale for each 32 of K, in each row or in each tile of 32 rows.

It has layouts for each token type.
"""

from typing import ClassVar

import torch

from megamoe._native import GROUP_K
from megamoe._runtime.checks import Pair, Stored, check_choice, check_tensor
from megamoe.formats import microscaling
from megamoe.formats.encoding import Encoding, Sources, check_floating, expert_chunks, refuse_nan_codes
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import FP8_RMS, exponent_bytes, finite_chunks, random_fp8, round_to_fp8

_TILES = Packing("mxfp8_tiles")


class Mxfp8(Encoding):
    name, title = "mxfp8", "MXFP8"
    code_dtypes = (torch.float8_e4m3fn,)
    scale_dtypes = microscaling.SCALE_DTYPES
    values_per_byte = 1
    other_layouts: ClassVar[tuple[str, ...]] = (_TILES.layout,)

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return rows, microscaling.scale_columns(k, dtype)

    def check_scales(self, name: str, weights: Stored, experts: tuple[int, ...], rows: int, k: int) -> None:
        scales, columns = weights[1], microscaling.scale_columns(k, weights[1].dtype)
        check_tensor(f"{name} scales", scales, self.scale_dtypes, (*experts, f"{rows} or {rows // GROUP_K}", columns))
        check_choice(f"the number of rows in {name} scales", scales.shape[-2], (rows, rows // GROUP_K))

    def packing_of(self, weights: Stored) -> Packing:
        return self.first_packing if weights[1].shape[-2] == weights[0].shape[-2] else _TILES

    def can_pack_as(self, weights: Stored, packing: Packing) -> bool:
        return packing in (self.first_packing, self.packing_of(weights))

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        exponents = microscaling.exponents_of(weights[1], weights[0].shape[2])
        is_to_expand = packing != _TILES and exponents.shape[1] != weights[0].shape[1]
        return Sources(exponents.repeat_interleave(GROUP_K, 1) if is_to_expand else exponents)

    def check_values(self, name: str, weights: Stored) -> int:
        for chunk, (codes, scales) in expert_chunks(weights):
            microscaling.checked_exponents(name, scales, codes.shape[2], chunk.start)
        refuse_nan_codes(name, weights[0])
        return 0

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor, rows_per_scale: int = 1) -> Pair:
        check_choice("rows_per_scale", rows_per_scale, (1, GROUP_K))
        experts, rows, k = check_floating(weights, GROUP_K)
        if rows % rows_per_scale:
            raise ValueError(f"weights has N = {rows}; pad it to a multiple of rows_per_scale={rows_per_scale}")
        grid = rows // rows_per_scale, k // GROUP_K
        codes = weights.new_empty(weights.shape, dtype=torch.float8_e4m3fn)
        exponents = weights.new_empty((experts, *grid), dtype=torch.uint8)
        for chunk, part in finite_chunks(weights, self.title, rows_per_scale):
            tiles = part.reshape(len(part), -1, rows_per_scale, grid[1], GROUP_K).transpose(2, 3)
            rounded, scales = round_to_fp8(tiles.flatten(3), rows_per_scale * GROUP_K, powers_of_two=True)
            codes[chunk] = rounded.view(tiles.shape).transpose(2, 3).reshape(part.shape)
            exponents[chunk.of_scales(rows_per_scale)] = exponent_bytes(scales[..., 0])
        return codes, exponents

    def quantize_for(self, weights: torch.Tensor, packing: Packing) -> Pair:
        return self.quantize(weights, GROUP_K if packing == _TILES else 1)

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        codes = random_fp8(experts, rows, k, generator)
        return codes, microscaling.random_exponents(codes, k, FP8_RMS, generator)


class Mxfp8Bf16(Mxfp8):
    name = "mxfp8_bf16"
    other_layouts = ()

    def packing_of(self, weights: Stored) -> Packing:
        return self.first_packing
