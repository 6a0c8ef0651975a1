"""Each weight reaches the tensor cores as it was published. The identity's product gives them back one by one."""

import math

import megamoe
import pytest
import torch
from megamoe import reference, testing, unfused
from megamoe._runtime.checks import parts_of
from megamoe.formats import rounding
from megamoe.formats.table import ENCODINGS
from stored import FORMS

ROWS, K = 384, 576


def draw(generator, most, *shape, least=0):
    return torch.randint(least, most, (1, *shape), dtype=torch.uint8, device=generator.device, generator=generator)


def finite_fp8(generator, *shape):
    codes = draw(generator, 256, *shape)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)


def assert_comes_back(stored, encoding, gated):
    """Up to the rounding of a GEMM's output, which is also that of an INT4 weight."""
    expected = reference.dequantize_weights(*parts_of(stored), encoding=encoding)[0].T
    identity = torch.eye(len(expected), dtype=torch.bfloat16, device=expected.device)
    count = torch.tensor([len(identity)], dtype=torch.int32, device=expected.device)
    assert megamoe.validate_weights(stored, encoding) == 0
    got = unfused.grouped_gemm(identity, megamoe.pack_weights(stored, gated=gated, encoding=encoding), count)
    assert torch.equal(got, expected.float().bfloat16())


@pytest.fixture(params=[False, True], ids=["plain", "gated"])
def gated(request):
    return request.param


def test_bf16(device, generator, gated):
    assert_comes_back(torch.randn(1, ROWS, K, device=device, generator=generator).bfloat16(), "bf16", gated)


def test_nvfp4_with_zero_subnormal_and_negative_scales(device, generator, gated):
    factors = 10 ** (20 * torch.rand(1, ROWS, device=device, generator=generator) - 10)
    for each in (factors, factors[:, :1]):
        stored = draw(generator, 256, ROWS, K // 2), finite_fp8(generator, ROWS, K // 16), each
        assert_comes_back(stored, "nvfp4", gated)


@pytest.mark.parametrize("group_size", [32, 64, 96, 192, K])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_int4_with_scales_of_either_sign(device, generator, group_size, dtype, has_zero_points):
    shape = ROWS, K // group_size
    scales = (torch.randn(1, *shape, device=device, generator=generator) / 100).half().to(dtype)
    stored = draw(generator, 256, ROWS, K // 2), scales, draw(generator, 16, *shape)
    assert_comes_back(stored[: 2 + has_zero_points], "int4", gated=has_zero_points)


def test_int4_at_a_wide_span_of_scales(device, generator, gated):
    exponents = draw(generator, 118, ROWS, K // 32).int() + draw(generator, 120, ROWS, 1).int() - 120
    scales = torch.ldexp(1 + draw(generator, 128, ROWS, K // 32) / 128, exponents).bfloat16()
    scales[0, 7], scales[0, 9, 3] = 0, 0
    assert_comes_back((draw(generator, 256, ROWS, K // 2), scales), "int4", gated)


def test_mxfp4_at_any_span_of_scales(device, generator, gated):
    stored = draw(generator, 256, ROWS, K // 2), draw(generator, 253, ROWS, K // 32)
    assert_comes_back(stored, "mxfp4_bf16", gated)


@pytest.mark.parametrize("rows_per_scale", [1, 32])
@pytest.mark.parametrize("span", [1, 3, 100])
def test_mxfp8_at_any_span_of_scales(device, generator, gated, rows_per_scale, span):
    exponents = draw(generator, 80 + span, ROWS // rows_per_scale, K // 32, least=80)
    assert_comes_back((finite_fp8(generator, ROWS, K), exponents), "mxfp8", gated)


@pytest.mark.parametrize("rows_per_scale", [1, 32])
def test_mxfp8_on_bf16_tokens_at_any_scale_that_bf16_holds(device, generator, gated, rows_per_scale):
    exponents = draw(generator, 246, ROWS // rows_per_scale, K // 32)
    assert_comes_back((finite_fp8(generator, ROWS, K), exponents), "mxfp8_bf16", gated)


@pytest.mark.parametrize("encoding", ["mxfp8_bf16", "row_fp8_bf16"])
def test_a_nan_code_that_was_not_validated_stays_in_its_row(device, generator, encoding):
    codes, scales = ENCODINGS[encoding].quantize(torch.randn(1, ROWS, K, device=device, generator=generator))
    codes.view(torch.uint8)[0, 5, 70] = 0xFF
    packed = megamoe.pack_weights((codes, scales), encoding=encoding)
    x, count = torch.ones(8, K, device=device).bfloat16(), torch.tensor([8], dtype=torch.int32, device=device)
    assert (~unfused.grouped_gemm(x, packed, count).isfinite()).all(0).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("encoding", ["row_fp8", "row_fp8_bf16"])
def test_row_fp8(device, generator, gated, encoding):
    scales = 10 ** (20 * torch.rand(1, ROWS, 1, device=device, generator=generator) - 10)
    for each in (scales, scales[:, :1].expand_as(scales)):
        assert_comes_back((finite_fp8(generator, ROWS, K), each), encoding, gated)


def test_scales_that_packing_rounds_are_counted(device, generator):
    scales = torch.ones(1, 64, 2, device=device)
    scales[0, :3, 1] += 2**-14
    with pytest.warns(UserWarning, match="has 3 scales that packing rounds"):
        assert megamoe.validate_weights((draw(generator, 256, 64, 32), scales), "int4") == 3
    scales[0, :2, 0] = 2**-125
    with pytest.warns(UserWarning, match=r"has 2 scales that packing rounds.*2\^119"):
        assert megamoe.validate_weights((draw(generator, 256, 64, 32), scales.bfloat16()), "int4") == 2


@pytest.mark.parametrize("form", FORMS)
def test_the_quantizers_error_and_the_packed_size(device, generator, form):
    encoding, quantize = FORMS[form]
    weights = torch.randn(2, 256, 512, device=device, generator=generator)
    weights[1, 5] = 0
    stored = parts_of(quantize(weights))
    restored = reference.dequantize_weights(*stored, encoding=encoding)
    assert testing.relative_error(restored, weights) < {1: 0.03, 2: 0.125}[ENCODINGS[encoding].values_per_byte]
    assert not restored[1, 5].any()
    packed = parts_of(megamoe.pack_weights(stored, encoding=encoding))
    assert sum(part.nbytes for part in packed) <= 1.03 * sum(part.nbytes for part in stored)
    assert all(
        map(torch.equal, packed, parts_of(megamoe.pack_weights([strided(p) for p in stored], encoding=encoding)))
    )


QUANTIZERS = {name: FORMS[name][1] for name in FORMS if name != "bf16"} | {"block_fp8": megamoe.quantize_block_fp8}


@pytest.mark.parametrize("form", QUANTIZERS)
def test_a_quantizers_bits_do_not_depend_on_its_chunks(device, generator, form, monkeypatch):
    sizes = 4 ** torch.rand(3, 320, 1, device=device, generator=generator)
    weights = torch.randn(3, 320, 192, device=device, generator=generator) * sizes
    whole = QUANTIZERS[form](weights)
    for limit in ("_CPU_CHUNK_VALUES", "_MOST_GPU_CHUNK_VALUES"):
        monkeypatch.setattr(rounding, limit, 70 * 192)
    assert len(list(rounding.fp32_chunks(weights))) == 3 * 5
    for part, expected in zip(QUANTIZERS[form](weights), whole, strict=True):
        assert torch.equal(part.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -1e39])
@pytest.mark.parametrize("form", [form for form in QUANTIZERS if form != "nvfp4-rows"])
def test_a_quantizer_names_the_row_that_fp32_cannot_hold(device, form, value):
    weights = torch.ones(3, 320, 192, dtype=torch.float64, device=device)
    weights[2, 300, 100] = value
    with pytest.raises(ValueError, match=r"weights\[2, 300\] holds NaN or infinity"):
        QUANTIZERS[form](weights)


def strided(part):
    return part if part.dtype == torch.bfloat16 and part.shape[-1] == 512 else part.mT.contiguous().mT


def spoiled(stored, index, value):
    parts = [part.clone() for part in parts_of(stored)]
    parts[index].view(-1)[-1] = value
    return parts


def test_bad_weights_are_refused(device, generator):
    layers = {name: testing.random_experts(2, 256, 128, generator, name) for name in ENCODINGS}
    int4, nvfp4, row_fp8, mxfp8, bf16 = (layers[name][0] for name in ("int4", "nvfp4", "row_fp8", "mxfp8", "bf16"))
    zero_points = torch.full_like(int4[1], 16, dtype=torch.uint8)
    for encoding, l1, message in [
        ("bf16", spoiled(bf16, 0, math.inf), r"has the weight inf at expert 1, \[255, 255\]"),
        ("bf16", bf16.float(), r"has dtype torch\.float32"),
        ("int4", spoiled(int4, 1, math.nan), "has the scale nan at expert 1"),
        ("int4", (int4[0], int4[1].repeat(1, 1, 2)), "has 16 scales a row .* a multiple of 32"),
        ("int4", (*int4, zero_points), "has the zero point 16"),
        ("nvfp4", nvfp4[:2], r"is 2 tensors.*\(codes, scales, factors\)"),
        ("nvfp4", spoiled(nvfp4, 1, math.nan), "has the scale nan at expert 1"),
        ("nvfp4", spoiled(nvfp4, 2, math.inf), "has the factor inf at expert 1"),
        ("nvfp4", (*nvfp4[:2], nvfp4[2].repeat(1, 2)), "factors is 2"),
        ("row_fp8", spoiled(row_fp8, 1, math.nan), "has the scale nan at expert 1"),
        ("row_fp8", spoiled(row_fp8, 0, math.nan), "holds NaN at expert 1, row 255"),
        ("mxfp8", spoiled(mxfp8, 1, 255), "byte 255, which is NaN"),
        ("mxfp8", (mxfp8[0], mxfp8[1][:, :2]), "scales is 2"),
    ]:
        with pytest.raises((ValueError, TypeError), match=f"l1_weights.*{message}"):
            megamoe.transform_weights_for_mega_moe(l1, layers[encoding][1], encoding=encoding)


@pytest.mark.parametrize("encoding", ["bf16", "int4", "nvfp4", "row_fp8", "mxfp8"])
def test_weights_that_name_no_encoding_are_not_guessed_at(device, generator, encoding):
    weights = testing.random_experts(2, 256, 128, generator, encoding)
    with pytest.raises((ValueError, TypeError), match=f"l1_weights.*'{encoding}'.*pass encoding"):
        megamoe.transform_weights_for_mega_moe(*weights)
