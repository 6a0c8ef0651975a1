"""Block-FP8 experts, which are used exactly as they are stored."""

import math
from pathlib import Path

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import reference, testing, unfused
from megamoe.bench.models import VARIANTS, Storage
from safetensors.torch import load_file

FP8 = Storage("block_fp8")


def one_count(rows, device):
    return torch.tensor([rows], dtype=torch.int32, device=device)


@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (64, 64), (448, 320), (1408, 192)])
@pytest.mark.parametrize("variant", [None, VARIANTS["gpt-oss-120b"]], ids=["plain", "biases"])
def test_a_layer(device, hidden, intermediate, variant):
    layer = Layer(device, 4, 2, hidden, intermediate, variant=variant, storage=FP8)
    inputs = [layer.inputs(tokens, masked_ratio=0.1) for tokens in (45, 2)]
    with layer.ranks(2, 45) as ranks:
        for buffer in ranks.buffers:
            testing.dirty_buffer(buffer)
        y, _ = layer.check(ranks, inputs)
    assert_same_bits(y, layer.expected(inputs[0]))


@pytest.mark.parametrize("gated", [False, True])
def test_every_weight_comes_back_as_stored(device, generator, gated):
    """The identity's product is one code times one scale, so a requantized or misplaced weight would show."""
    codes = torch.randint(256, (1, 384, 320), dtype=torch.uint8, device=device, generator=generator)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 1).view(torch.float8_e4m3fn)
    scales = 10 ** (40 * torch.rand(1, 3, 3, device=device, generator=generator) - 20)
    identity = 256 * torch.eye(320, dtype=torch.bfloat16, device=device)
    got = unfused.grouped_gemm(identity, megamoe.pack_weights((codes, scales), gated=gated), one_count(320, device))
    assert torch.equal(got, (256 * reference.dequantize_block_fp8(codes, scales))[0].T.float().bfloat16())


def test_the_gemm_is_within_its_rounding_to_bf16(device, generator):
    weights = testing.random_block_fp8(1, 256, 7168, generator)
    staged = unfused.stage_tokens(torch.randn(24, 7168, device=device, generator=generator).bfloat16())
    got = unfused.grouped_gemm(staged, megamoe.pack_weights(weights), one_count(24, device))
    expected = reference.dequantize_fp8(*staged.to_rows()) @ reference.dequantize_block_fp8(*weights)[0].T
    assert testing.relative_error(got, expected) <= 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [1024, 1088])
def test_every_tile_width_gives_the_same_bits(gpu, hidden):
    layer = Layer(gpu, experts=2, topk=1, hidden=hidden, intermediate=hidden, storage=FP8)
    inputs = layer.inputs(256)
    inputs.topk_idx.fill_(1)
    expected = layer.expected(inputs)
    for num_sms in (2, None):
        with layer.ranks(1, 256, num_sms=num_sms) as ranks:
            for tokens in (1, *range(15, 257, 16)):
                (y,) = layer.check(ranks, [testing.Inputs(*(part[:tokens] for part in inputs))], sample=8)
                assert_same_bits(y, expected[:tokens])


def test_the_two_projections_may_differ_in_encoding(device):
    layer = Layer(device)
    layer.set_weights(layer.w1, Layer(device, storage=FP8).w2)
    with layer.ranks(2, 20) as ranks:
        layer.check(ranks, [layer.inputs(20), layer.inputs(3)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_narrower_scales_and_strides_pack_alike(device, generator, dtype):
    codes, scales = testing.random_block_fp8(2, 256, 384, generator)
    narrow = scales.to(dtype)
    expected = megamoe.pack_weights((codes, narrow.float()))
    got = megamoe.pack_weights((codes.mT.contiguous().mT, narrow.mT.contiguous().mT))
    assert all(map(torch.equal, got, expected))


def test_the_quantizer_scales_each_block_by_itself(device, generator):
    weights = torch.randn(2, 192, 320, device=device, generator=generator)
    weights[0, 128:, 256:] *= 1e6
    weights[1, :128, :128] = 0
    codes, scales = megamoe.quantize_block_fp8(weights)
    assert scales.shape == (2, 2, 3) and codes[0, 128:, 256:].float().abs().max() == 448
    torch.testing.assert_close(
        reference.dequantize_block_fp8(codes, scales).float()[..., :256], weights[..., :256], rtol=2**-4, atol=2e-5
    )
    assert testing.relative_error(reference.dequantize_block_fp8(codes, scales), weights) < 3e-2
    weights[1, 5, 0] = math.inf
    with pytest.raises(ValueError, match=r"weights\[1, 5\] holds NaN or infinity"):
        megamoe.quantize_block_fp8(weights)


def test_an_expert_is_replaced_a_projection_at_a_time(device):
    layer, other = (Layer(device, hidden=192, seed=seed, storage=FP8) for seed in (0, 1))
    (codes, scales), before = other.w1, [part.clone() for part in (*layer.l1, *layer.l2)]
    for half, projection in enumerate(("gate", "up")):
        megamoe.replace_expert(layer.l1, layer.l2, 3, projection, (codes[3].chunk(2)[half], scales[3].chunk(2)[half]))
    megamoe.replace_expert(layer.l1, layer.l2, 3, "down", (other.w2[0][3], other.w2[1][3]))
    for got, old, new in zip((*layer.l1, *layer.l2), before, (*other.l1, *other.l2), strict=True):
        old[3] = new[3]
        assert torch.equal(got, old)

    floats = torch.randn(192, 128, device=device)
    megamoe.replace_expert(layer.l1, layer.l2, 0, "down", floats)
    assert torch.equal(layer.l2[0][:1], megamoe.pack_weights(megamoe.quantize_block_fp8(floats[None]))[0])
    with pytest.raises(TypeError, match="the packed 'down' is block_fp8"):
        megamoe.replace_expert(
            layer.l1, layer.l2, 0, "down", [part[0] for part in megamoe.quantize_mxfp4(floats[None])]
        )


def test_a_stored_module_opens(device):
    """Release 0.4.0 wrote it. Never write it again: a later format needs a migration that passes this."""
    stored = load_file(Path(__file__).parent / "data" / "block_fp8_state_1.safetensors", str(device))
    state = {name: tensor for name, tensor in stored.items() if not name.startswith("example.")}
    shared = {
        f"shared_{n}_weights": (state[f"shared_{n}_blocks"], state[f"shared_{n}_row_scales"]) for n in ("l1", "l2")
    }
    with megamoe.get_symm_buffer_for_mega_moe(None, 1, 8, 1, 192, 64, device) as buffer:
        module = megamoe.MegaMoE(buffer, **shared, encoding="block_fp8")
        module.load_state_dict(state)
        y = module(*(stored[f"example.{name}"] for name in testing.Inputs._fields))
    assert testing.relative_error(y, stored["example.reference"]) <= testing.REFERENCE_LIMIT


def test_bad_weights_are_refused(device, generator):
    (codes, scales), w2 = testing.random_experts(2, 256, 128, generator, "block_fp8")
    for value in (-1.0, math.inf, math.nan):
        bad = scales.clone()
        bad[1, 0, 1] = value
        with pytest.raises(ValueError, match=rf"l1_weights has the scale {value} at expert 1, block \[0, 1\]"):
            megamoe.transform_weights_for_mega_moe((codes, bad), w2)
    with pytest.raises(ValueError, match=r"l1_weights scales has shape \[2, 2, 1\]; .* \[2, 2, 2\]"):
        megamoe.transform_weights_for_mega_moe((codes, scales[..., :1]), w2)
    with pytest.raises(TypeError, match=r"l1_weights scales has dtype torch\.float64"):
        megamoe.transform_weights_for_mega_moe((codes, scales.double()), w2)
    with pytest.raises(TypeError, match=r"weights codes has dtype torch\.float8_e4m3fn"):
        megamoe.validate_mxfp4((codes, scales))
    codes.view(torch.uint8)[1, 7, 3] = 0xFF
    with pytest.raises(ValueError, match="l1_weights holds NaN at expert 1, row 7"):
        megamoe.transform_weights_for_mega_moe((codes, scales), w2)
