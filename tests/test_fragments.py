"""The GPU's expansion of packed weights to BF16, simulated on the CPU, gives the published values."""

import ctypes

import megamoe
import pytest
import torch
from megamoe import _native, reference
from megamoe.formats.table import ENCODINGS
from simulation import build_simulated

pytestmark = pytest.mark.slow

ROWS, K = 128, 64  # one block


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_simulated("fragments", tmp_path_factory.mktemp("fragments"))


@pytest.mark.parametrize("encoding", ["int4", "nvfp4", "mxfp4_bf16", "mxfp8_bf16", "row_fp8_bf16"])
def test_a_simulated_block(library, encoding):
    generator = torch.Generator().manual_seed(0)
    codes, scales, *factors = ENCODINGS[encoding].random(1, ROWS, K, generator)
    codes.view(torch.uint8).random_(256, generator=generator)
    if codes.dtype == torch.float8_e4m3fn:
        codes.view(torch.uint8)[codes.isnan()] = 0
    if scales.dtype == torch.uint8:
        scales.random_(246, generator=generator)[0, 0] = 0
    if scales.dtype == torch.float32:  # It multiplies the sum, so only a power of two keeps a value in BF16.
        scales = scales.log2().round().exp2()
    stored = codes, scales, *map(torch.ones_like, factors)

    block, row_scales = megamoe.pack_weights(stored, encoding=encoding)
    values = torch.zeros(ROWS, K, dtype=torch.bfloat16)
    library.expand_block(
        _native.ENCODINGS[encoding].id, *(ctypes.c_void_p(each.data_ptr()) for each in (block, values))
    )
    expected = reference.dequantize_weights(*stored, encoding=encoding)[0].float().bfloat16()
    assert torch.equal(values.double() * row_scales.view(ROWS, 1), expected.double())
