"""Block FP8: E4M3 codes with a scale for each 128 x 128."""

import math

import torch

from megamoe._native import BLOCK_K, BLOCK_ROWS
from megamoe._runtime.checks import FLOATS, Pair, Stored, check_tensor, k_blocks_in
from megamoe.formats.encoding import Encoding, Sources, expert_chunks, refuse_nan_codes
from megamoe.formats.packing import Packing
from megamoe.formats.rounding import FP8_RMS, finite_chunks, random_fp8, round_to_fp8


class BlockFp8(Encoding):
    name, title = "block_fp8", "block FP8"
    code_dtypes = (torch.float8_e4m3fn,)
    scale_dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)  # FP32 holds each exactly.
    values_per_byte = 1

    def scale_shape(self, rows: int, k: int, dtype: torch.dtype | None = None) -> tuple[int, int]:
        return -(-rows // BLOCK_ROWS), k_blocks_in(k)

    def sources(self, weights: Stored, packing: Packing) -> Sources:
        return Sources(weights[1].float())

    def check_values(self, name: str, weights: Stored) -> int:
        for chunk, part in expert_chunks(weights):
            scales = part[1].float()
            invalid = ~((scales >= 0) & scales.isfinite())
            if invalid.any():
                expert, row, column = invalid.nonzero()[0].tolist()
                raise ValueError(
                    f"{name} has the scale {scales[expert, row, column].item()} at expert {chunk.start + expert}, "
                    f"block [{row}, {column}]; every scale must be finite and not negative"
                )
        refuse_nan_codes(name, weights[0])
        return 0

    @torch.no_grad()
    def quantize(self, weights: torch.Tensor) -> Pair:
        experts, rows, k = check_tensor("weights", weights, FLOATS, ("experts", "N", "K"), for_kernel=False).shape
        if rows == 0 or k == 0:
            raise ValueError(f"weights has shape {list(weights.shape)}; pass matrices that are not empty")
        codes = weights.new_empty(weights.shape, dtype=torch.float8_e4m3fn)
        scales = weights.new_empty((experts, *self.scale_shape(rows, k)), dtype=torch.float32)
        for chunk, part in finite_chunks(weights, self.title, BLOCK_ROWS):
            codes[chunk], scales[chunk.of_scales(BLOCK_ROWS)] = _round_blocks(part)
        return codes, scales

    def random(self, experts: int, rows: int, k: int, generator: torch.Generator) -> Pair:
        """The scales span a factor of four, and are no powers of two."""
        codes = random_fp8(experts, rows, k, generator)
        spread = 4 ** -torch.rand(experts, *self.scale_shape(rows, k), device=codes.device, generator=generator)
        return codes, spread * (4 / (FP8_RMS * math.sqrt(k)))


def _round_blocks(weights: torch.Tensor) -> Pair:
    _, rows, k = weights.shape
    blocks = torch.nn.functional.pad(weights, (0, -k % BLOCK_K, 0, -rows % BLOCK_ROWS))
    blocks = blocks.unflatten(2, (-1, BLOCK_K)).unflatten(1, (-1, BLOCK_ROWS)).transpose(2, 3).contiguous()
    codes, scales = round_to_fp8(blocks.flatten(3), BLOCK_ROWS * BLOCK_K, powers_of_two=False)
    return codes.view(blocks.shape).transpose(2, 3).flatten(3).flatten(1, 2)[:, :rows, :k], scales[..., 0]
