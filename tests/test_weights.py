"""The quantizers, and packing."""

import ast
import hashlib
import sys
import warnings
from pathlib import Path

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import reference, testing, unfused
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def unpack(packed, k):
    """One expert's weights as the GEMM sees them: its product with the identity is exact."""
    device = packed[0].device
    identity = torch.eye(k, dtype=torch.bfloat16, device=device)
    return unfused.grouped_gemm(identity, packed, torch.tensor([k], dtype=torch.int32, device=device)).T.double()


def test_mxfp4_rounds_to_the_nearest_value_without_clipping(device, generator):
    w = (
        torch.randn(3, 16, 256, device=device, generator=generator)
        * torch.logspace(-20, 20, 16, device=device)[:, None]
    )
    codes, exponents = megamoe.quantize_mxfp4(w)
    scales = torch.exp2(exponents.double() - 127).repeat_interleave(32, 2)
    scaled = w.double() / scales
    largest = scaled.abs().unflatten(2, (-1, 32)).amax(3)
    assert ((largest > 3) & (largest <= 6)).all()
    nearest = FP4.to(device)[(scaled.abs()[..., None] - FP4.to(device)).abs().argmin(3)] * scaled.sign()
    torch.testing.assert_close(reference.dequantize_mxfp4(codes, exponents) / scales, nearest)


def test_mxfp4_breaks_ties_to_even_and_puts_even_k_low():
    w = torch.zeros(1, 1, 32)
    w[0, 0, :8] = torch.tensor([0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5, -6])
    codes, exponents = megamoe.quantize_mxfp4(w)
    assert codes[0, 0, :4].tolist() == [0x20, 0xC2, 0x64, 0xF6]
    assert exponents.item() == 127


@pytest.mark.parametrize("x_sf_format", ["ue8m0", "fp32"])
def test_fp8_keeps_four_bits(device, generator, x_sf_format):
    x = torch.randn(5, 256, device=device, generator=generator) * 1000
    x[0] = 0
    values, scales = megamoe.quantize_fp8(x, x_sf_format)
    assert scales.shape == (5, 2)
    torch.testing.assert_close(reference.dequantize_fp8(values, scales), x.double(), rtol=2**-4, atol=0.02)


@pytest.mark.parametrize("gated", [False, True])
def test_packing_is_exact_across_11_binades(device, generator, gated):
    codes, _ = testing.random_mxfp4(1, 256, 384, generator)
    exponents = torch.randint(0, 12, (1, 256, 12), device=device, generator=generator)
    weights = codes, (exponents + torch.arange(256, device=device)[:, None] // 2 + 60).to(torch.uint8)
    assert megamoe.validate_mxfp4(weights) == 0
    assert torch.equal(unpack(megamoe.pack_weights(weights, gated=gated), 384), reference.dequantize_mxfp4(*weights)[0])


def test_low_groups_are_rerounded_and_counted(device, generator):
    codes, exponents = testing.random_mxfp4(1, 128, 640, generator)
    exponents[:] = 127 - torch.arange(20, device=device)
    codes[0, 0, -16:], exponents[0, 0, -1] = 0x88, 250  # All-zero groups are exempt, whatever their scale.
    with pytest.warns(UserWarning, match=f"has {128 * 8 - 1} groups"):
        megamoe.validate_mxfp4((codes, exponents))
    exact = reference.dequantize_mxfp4(codes, exponents)[0]
    got = unpack(megamoe.pack_weights((codes, exponents)), 640)
    assert torch.equal(got[:, : 12 * 32], exact[:, : 12 * 32])
    # Below 4, the grid's steps of 0.5 and 1 round ties to even, as FP4 does.
    low = exact[:, 12 * 32 :] * 2**11
    assert torch.equal(got[:, 12 * 32 :] * 2**11, (low * 2).round() / 2)


@pytest.mark.parametrize("is_strided", [False, True])
def test_low_groups_are_counted_in_every_row_of_many(device, is_strided):
    codes = torch.full((3, 512, 1024), 0x11, dtype=torch.uint8, device=device)
    codes = codes.mT.contiguous().mT if is_strided else codes
    exponents = torch.full((3, 512, 64), 127, dtype=torch.uint8, device=device)
    exponents[:, 0::2, 5], exponents[:, 1::2, 5], exponents[2, -1, :3] = 115, 116, 0
    with pytest.warns(UserWarning, match="groups"):
        assert megamoe.validate_mxfp4((codes, exponents)) == 3 * 256 + 3
    assert (codes == 0x11).all()


def test_every_scale_format_packs_alike(device, generator):
    codes, exponents = testing.random_mxfp4(2, 128, 256, generator)
    expected = megamoe.pack_weights((codes, exponents))
    words = exponents.view(torch.int32)
    floats = (exponents.int() << 23).view(torch.float32)
    for scales in (exponents.view(torch.float8_e8m0fnu), floats, words, words.mT.contiguous().mT):
        weights = codes.view(torch.int8), scales
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            megamoe.validate_mxfp4(weights)
        for got, part in zip(megamoe.pack_weights(weights), expected, strict=True):
            assert_same_bits(got, part)
        assert torch.equal(reference.dequantize_mxfp4(*weights), reference.dequantize_mxfp4(codes, exponents))


def test_an_expert_lives_in_its_own_slices(device, generator):
    codes, exponents = testing.random_mxfp4(3, 256, 128, generator)
    together = megamoe.pack_weights((codes, exponents), gated=True)
    alone = megamoe.pack_weights((codes[1:2], exponents[1:2]), gated=True)
    for whole, part in zip(together, alone, strict=True):
        assert_same_bits(whole[1:2], part)


def test_format_1_does_not_change(device):
    def pattern(size):
        return (torch.arange(size) ** 2 * 2654435761 >> 13).to(torch.uint8).to(device)

    weights = pattern(2 * 256 * 128).view(2, 256, 128), 110 + pattern(2 * 256 * 8).view(2, 256, 8) % 16
    blocks, row_scales = megamoe.pack_weights(weights, gated=True)
    assert (blocks.shape, row_scales.shape) == ((2, 2, 2, 8448), (2, 1, 2, 128))
    digest = hashlib.sha256(blocks.cpu().numpy().tobytes() + row_scales.cpu().numpy().tobytes()).hexdigest()
    assert digest[:16] == "d36ecbb6e0f29f04"


def test_a_stored_format_1_file_opens(device):
    """Release 0.1.0 wrote it. Never write it again: a later format needs a migration that passes this."""
    stored = load_file(Path(__file__).parent / "data" / "packed_format_1.safetensors", str(device))
    l1, l2, w1, w2 = ((stored[f"{name}.0"], stored[f"{name}.1"]) for name in ("l1", "l2", "w1", "w2"))
    for packed, original in ((l1, w1), (l2, w2)):
        assert torch.equal(unpack(packed, 2 * original[0].shape[2]), reference.dequantize_mxfp4(*original)[0])
    inputs = testing.random_inputs(40, 256, 1, 1, torch.Generator(device).manual_seed(0))
    with megamoe.get_symm_buffer_for_mega_moe(None, 1, 40, 1, 256, 128, device) as buffer:
        y = megamoe.moe(*inputs, l1, l2, buffer)
    assert testing.relative_error(y, reference.moe(*inputs, w1, w2)) <= testing.REFERENCE_LIMIT


def test_packed_weights_survive_safetensors_and_a_change_of_device(device, tmp_path):
    layer, path = Layer(device), tmp_path / "packed.safetensors"
    inputs = layer.inputs(9)
    save_file({str(index): part for index, part in enumerate((*layer.l1, *layer.l2))}, path)
    parts = [part.to(device) for _, part in sorted(load_file(path, "cpu").items())]
    with layer.buffer(9) as buffer:
        expected = megamoe.moe(*inputs, layer.l1, layer.l2, buffer)
        assert_same_bits(megamoe.moe(*inputs, parts[:2], parts[2:], buffer), expected)


@pytest.mark.parametrize("bad", [255, 0.75, 0.0, -1.0, torch.inf, torch.nan])
def test_a_scale_that_mxfp4_cannot_hold_is_refused(device, generator, bad):
    w1, (codes, scales) = testing.random_experts(2, 128, 128, generator)
    scales = scales if bad == 255 else torch.ones_like(scales, dtype=torch.float32)
    scales[1, 5, 2] = bad
    with pytest.raises(ValueError, match=r"l2_weights has the scale .* at expert 1, row 5, group 2"):
        megamoe.transform_weights_for_mega_moe(w1, (codes, scales))


def test_the_reference_imports_only_torch():
    nodes = list(ast.walk(ast.parse(Path(reference.__file__).read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}
