"""No value in memory leads an access out of bounds. scripts/sanitize.sh runs these where it would show."""

import megamoe
import pytest
import torch
from layers import PATHS, Layer, assert_same_bits
from megamoe import testing, unfused
from megamoe.bench.models import VARIANTS
from stored import FORMS, layer_in
from torch.utils._pytree import tree_map


def noise_like(tensor, generator):
    size = tensor.numel() * tensor.element_size()
    noise = torch.randint(256, (size,), dtype=torch.uint8, device=tensor.device, generator=generator)
    return noise.view(tensor.dtype).view(tensor.shape)


def wild_counts(size, generator):
    choices = torch.tensor([0, 1, 7, 40, 300, -1, 2**31 - 1, -(2**31), 2**30], dtype=torch.int32)
    return choices.to(generator.device)[torch.randint(9, (size,), device=generator.device, generator=generator)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("tokens", [3, 330])
@pytest.mark.parametrize("x_sf_format", ["ue8m0", "fp32"])
@pytest.mark.parametrize("with_variants", [False, True])
def test_noise_in_every_input(device, generator, path, tokens, x_sf_format, with_variants):
    layer = (
        Layer(device, 8, 2, 320, 192, variant=VARIANTS["gpt-oss-120b"]) if with_variants else Layer(device, hidden=384)
    )
    biases = {name: noise_like(bias, generator) for name, bias in layer.options.items() if name.endswith("bias")}
    inputs = layer.inputs(tokens)
    weights = [tuple(noise_like(part, generator) for part in packed) for packed in (layer.l1, layer.l2)]
    x = tuple(noise_like(part, generator) for part in megamoe.quantize_fp8(inputs.x, x_sf_format))
    ids = torch.where(inputs.topk_weights > 0.3, inputs.topk_idx, noise_like(inputs.topk_idx, generator))
    with layer.buffer(tokens, ring_rows=256, num_sms=4) as buffer:
        expected = layer.call(inputs, buffer, path)
        for noisy in (x, noise_like(inputs.x, generator)):
            testing.dirty_buffer(buffer)
            path(noisy, ids, noise_like(inputs.topk_weights, generator), *weights, buffer, **biases)
        assert_same_bits(layer.call(inputs, buffer, path), expected)
        buffer.check()


@pytest.mark.parametrize("form", FORMS)
def test_noise_in_each_encoding(device, generator, form):
    layer = layer_in(form, device, hidden=320, intermediate=192)
    inputs = layer.inputs(150)
    weights = [tree_map(lambda part: noise_like(part, generator), packed) for packed in (layer.l1, layer.l2)]
    with layer.buffer(150, ring_rows=256, num_sms=4) as buffer:
        expected = layer.call(inputs, buffer)
        for path, tokens in ((megamoe.moe, 150), (megamoe.moe, 3), (unfused.moe, 40)):
            testing.dirty_buffer(buffer)
            x, ids, routing_weights = (part[:tokens] for part in inputs)
            path(noise_like(x, generator), ids, noise_like(routing_weights, generator), *weights, buffer)
        assert_same_bits(layer.call(inputs, buffer), expected)
        buffer.check()


def test_noise_between_the_unfused_steps(device, generator):
    layer = Layer(device)
    inputs = layer.inputs(50)
    with layer.buffer(50, num_sms=4) as buffer:
        expected = layer.call(inputs, buffer)
        for _ in range(6):
            received = unfused.dispatch(*inputs, buffer)
            counts = received.rows_per_expert.copy_(wild_counts(layer.experts, generator))
            received.homes.copy_(noise_like(received.homes, generator) >> 6)
            gate_up = unfused.grouped_gemm(received.tokens, layer.l1, counts, num_sms=4)
            activations = unfused.swiglu(gate_up, received.routing_weights, counts)
            unfused.combine(unfused.grouped_gemm(activations, layer.l2, counts, num_sms=4), received, buffer)
        assert_same_bits(layer.call(inputs, buffer), expected)
        buffer.check()


def test_noise_in_weights_that_are_packed_unchecked(device, generator):
    codes, scales = testing.random_mxfp4(2, 256, 384, generator)
    noisy = codes, noise_like(scales, generator)
    on_cpu = megamoe.pack_weights(tuple(part.cpu() for part in noisy), gated=True)
    blocks, _ = megamoe.pack_weights(noisy, gated=True)
    assert_same_bits(blocks.cpu(), on_cpu[0])
    offsets = blocks.unflatten(3, (2, -1))[..., -128:]
    assert max(int((offsets >> 4).max()), int((offsets & 15).max())) == 11
