"""Each step of the unfused path, used alone."""

import megamoe
import pytest
import torch
from layers import Layer, assert_same_bits
from megamoe import reference, testing, unfused


def row_ranges(counts):
    first = 0
    for count in counts:
        yield slice(first, first + count)
        first += -(-count // unfused.ROW_ALIGNMENT) * unfused.ROW_ALIGNMENT


def as_counts(counts, device):
    return torch.tensor(counts, dtype=torch.int32, device=device)


def values_of(staged):
    return reference.dequantize_fp8(*staged.to_rows())


@pytest.mark.parametrize("gated", [False, True])
def test_gemm_keeps_the_order_of_the_weight_rows(device, generator, gated):
    counts = [3, 0, 70, 300, 9]
    weights = testing.random_mxfp4(5, 512, 384, generator)
    x = megamoe.quantize_fp8(torch.randn(393, 384, device=device, generator=generator))
    y = unfused.grouped_gemm(x, megamoe.pack_weights(weights, gated=gated), as_counts(counts, device))
    tokens, matrices = reference.dequantize_fp8(*x), reference.dequantize_mxfp4(*weights)
    assert y.shape == (393, 512)
    for matrix, rows in zip(matrices, row_ranges(counts), strict=True):
        assert testing.relative_error(y[rows], tokens[rows] @ matrix.T) <= 3e-3


@pytest.mark.parametrize(("kind", "limit"), [("noise", 3e-3), ("cosine 0.2", 3e-3), ("all positive", 1e-2)])
def test_gemm_accuracy_at_long_k(device, generator, kind, limit):
    k, rows = 7168, 200 if device.type == "cuda" else 16
    w, x = (torch.randn(count, k, device=device, generator=generator) for count in (512, rows))
    if kind == "cosine 0.2":
        shared = 0.5 * torch.randn(k, device=device, generator=generator)
        w, x = w + shared, x + shared
        assert torch.cosine_similarity(w[:rows], x).mean().item() == pytest.approx(0.2, abs=0.02)
    elif kind == "all positive":
        w, x = w.abs(), x.abs()
    weights, tokens = megamoe.quantize_mxfp4(w[None]), megamoe.quantize_fp8(x)
    y = unfused.grouped_gemm(tokens, megamoe.pack_weights(weights), as_counts([rows], device))
    error = testing.relative_error(y, reference.dequantize_fp8(*tokens) @ reference.dequantize_mxfp4(*weights)[0].T)
    print(f"{device.type} GEMM error, {kind}: {error:.2e}")
    assert error <= limit


def test_gemm_never_runs_past_its_rows(device, generator):
    packed = megamoe.pack_weights(testing.random_mxfp4(3, 128, 128, generator))
    x = torch.randn(20, 128, device=device, generator=generator).bfloat16()
    y = unfused.grouped_gemm(x, packed, as_counts([-5, 2**31 - 1, 2**31 - 1], device))
    assert_same_bits(y, unfused.grouped_gemm(x, packed, as_counts([0, 20, 0], device)))


@pytest.mark.parametrize("k", [128, 1408, 16384])
def test_staging_keeps_the_values_of_per_32_quantization(device, generator, k):
    x = (
        torch.randn(11, k, device=device, generator=generator) * torch.logspace(-20, 20, 11, device=device)[:, None]
    ).bfloat16()
    quantized = megamoe.quantize_fp8(x)
    expected, staged = reference.dequantize_fp8(*quantized), unfused.stage_tokens(quantized)
    largest = expected.abs().amax(1, keepdim=True)
    large = expected.abs() >= largest * 2**-13
    assert torch.equal(values_of(staged)[large], expected[large])
    assert ((values_of(staged) - expected).abs() <= largest * 2**-17).all()
    assert torch.equal(values_of(unfused.stage_tokens(x)), values_of(staged))


def test_staging_ignores_the_scale_of_an_all_zero_group(device, generator):
    values, scales = megamoe.quantize_fp8(1e-30 * torch.randn(1, 256, device=device, generator=generator))
    values.view(torch.uint8)[:, :32] = 0
    expected = values_of(unfused.stage_tokens((values, scales)))
    scales.view(torch.uint8)[:, 0] = 254
    assert expected.any()
    assert torch.equal(values_of(unfused.stage_tokens((values, scales))), expected)


@pytest.mark.parametrize("clamp", [10.0, None])
def test_swiglu_caps_the_gate_above_and_up_on_both_sides(device, clamp):
    levels = torch.tensor([-30.0, -10, -1, 2, 10, 30], device=device)
    gate_up = torch.cartesian_prod(levels, levels).repeat_interleave(128, 1).bfloat16()
    weights = torch.linspace(0.1, 2, 36, device=device)
    got = values_of(unfused.swiglu(gate_up, weights, as_counts([36], device), activation_clamp=clamp))
    torch.testing.assert_close(got, reference.swiglu(gate_up, clamp) * weights[:, None], rtol=2**-4, atol=0)


def test_dispatch_delivers_each_slot_once(device):
    layer = Layer(device)
    inputs = [layer.inputs(30, masked_ratio=0.2), layer.inputs(11, masked_ratio=0.2)]
    tokens = [values_of(unfused.stage_tokens(part.x)) for part in inputs]
    with layer.ranks(2, 30) as ranks:
        ranks.run(lambda buffer: unfused.dispatch(*inputs[1 - buffer.rank], buffer))  # No combine need follow.
        results = ranks.run(lambda buffer: unfused.dispatch(*inputs[buffer.rank], buffer))
    seen = []
    for rank, result in enumerate(results):
        values = values_of(result.tokens)
        for expert, rows in enumerate(row_ranges(result.rows_per_expert.tolist()), start=4 * rank):
            for row in range(rows.start, rows.stop):
                home, slot = divmod(int(result.homes[row]), 2**24)
                assert inputs[home].topk_idx.flatten()[slot] == expert
                assert inputs[home].topk_weights.flatten()[slot] == result.routing_weights[row]
                assert torch.equal(values[row], tokens[home][slot // 2])
                seen.append((home, slot))
    assert len(set(seen)) == len(seen) == sum((part.topk_idx >= 0).sum() for part in inputs)


def test_combine_sums_in_slot_order(device):
    layer = Layer(device, topk=3)
    inputs = [layer.inputs(9), layer.inputs(4)]
    with layer.ranks(2, 9) as ranks:
        results = ranks.run(lambda buffer: unfused.dispatch(*inputs[buffer.rank], buffer))
        # In FP32, only an order that adds the 1 last keeps it.
        for by_choice, expected in (([2.0**30, -(2.0**30), 1], 1), ([1, 2.0**30, -(2.0**30)], 0)):
            table = torch.tensor(by_choice, device=device).bfloat16()
            rows = [table[result.homes.long() % 2**24 % 3, None].repeat(1, layer.hidden) for result in results]
            outputs = ranks.run(
                lambda buffer, rows=rows: unfused.combine(rows[buffer.rank], results[buffer.rank], buffer)
            )
            assert (torch.cat(outputs) == expected).all()
