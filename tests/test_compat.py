"""megamoe.compat: DeepGEMM's harness interfaces."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import megamoe
import pytest
import torch
from layers import CLAMP, Layer, assert_same_bits
from megamoe import reference, testing
from megamoe.bench.models import Storage, Variant
from megamoe.compat import deep_ep, deep_gemm, do_bench, tilelang_ops
from megamoe.compat.deep_gemm.utils import per_token_cast_to_fp4, per_token_cast_to_fp8
from processes import free_port


def run_script(device, folder, num_ranks, sizes):
    environment = {name: value for name, value in os.environ.items() if name not in ("WORLD_SIZE", "MASTER_ADDR")}
    environment |= {"MASTER_PORT": free_port()} | ({"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {})
    command = [sys.executable, Path(__file__).with_name("deep_gemm_script.py"), folder, *map(str, (num_ranks, *sizes))]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Results:") == 1
    reports = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    # An exit status of 0 would not do: the original harness gives that when it skips its baseline.
    rounds = ["eager"] * 3 + ["graph"] * (3 if device.type == "cuda" else 0)
    assert [report["compared"] for report in reports] == [rounds] * num_ranks
    assert all(report["fused_s"] > 0 and report["baseline_ms"] > 0 for report in reports)
    assert all(json.loads((folder / f"rank{rank}.json").read_text())["traceEvents"] for rank in range(num_ranks))


@pytest.mark.parametrize("num_ranks", [1, 3])
@pytest.mark.slow
def test_a_harness_script_finds_its_baseline_equal(device, num_ranks, tmp_path):
    run_script(device, tmp_path, num_ranks, (300 if device.type == "cuda" else 24, 256, 128, 6, 2))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_harness_script_at_its_own_sizes(gpu, tmp_path):
    run_script(gpu, tmp_path, 1, (8192, 7168, 3072, 48, 6))


def test_no_top_level_module_shadows_the_originals():
    sources = Path(__file__).parents[1] / "python"
    assert {file.relative_to(sources).parts[0] for file in sources.rglob("*.py")} == {"megamoe"}


@pytest.fixture
def ep_buffer(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    monkeypatch.setattr(deep_gemm._gemm, "_alignment", 128)
    buffer = deep_ep.ElasticBuffer(None, num_max_tokens_per_rank=300, hidden=256, num_topk=2)
    yield buffer
    buffer.destroy()


@pytest.mark.parametrize("x_sf_format", ["ue8m0", "fp32"])
@pytest.mark.parametrize("alignment", [8, 24, 128])
def test_each_step_means_what_the_original_does(device, ep_buffer, x_sf_format, alignment):
    layer = Layer(device)
    x, ids, weights = layer.inputs(300, masked_ratio=0.1)
    x, ids = megamoe.quantize_fp8(x, x_sf_format), ids.masked_fill((ids == 0) | (ids == 4), -1)
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    recv_x, _, recv_weights, handle, event = ep_buffer.dispatch(
        x, topk_idx=ids, topk_weights=weights, num_experts=8, expert_alignment=alignment, do_expand=True
    )
    event.current_stream_wait()
    ends = handle.psum_num_recv_tokens_per_expert

    def gemm(a, b):
        d = torch.empty(len(a[0]), b[0].shape[1], dtype=torch.bfloat16, device=device)
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(a, b, d, ends, use_psum_layout=True)
        return d

    gate_up = gemm(recv_x, layer.w1)
    activations = tilelang_ops.swiglu_apply_weight_to_fp8(gate_up, recv_weights, ends[-1], clamp_value=CLAMP)
    assert activations[1].stride(0) == 1
    start = 0
    for expert, end in enumerate(ends.tolist()):
        rows, chosen = slice(start, end), (ids == expert).nonzero()
        order, wanted_order = recv_weights[rows].argsort(), weights[ids == expert].argsort()
        assert torch.equal(recv_weights[rows][order], weights[ids == expert][wanted_order])
        tokens = reference.dequantize_fp8(*recv_x)[rows]
        assert testing.relative_error(tokens[order], reference.dequantize_fp8(*x)[chosen[wanted_order, 0]]) <= 4e-2
        product = tokens @ reference.dequantize_mxfp4(layer.w1[0][expert], layer.w1[1][expert]).T
        assert testing.relative_error(gate_up[rows], product) <= 4e-3
        weighted = reference.swiglu(gate_up[rows], CLAMP) * recv_weights[rows, None]
        assert testing.relative_error(reference.dequantize_fp8(*activations)[rows], weighted) <= 4e-2
        start = deep_gemm.utils.align(end, alignment)
    y = ep_buffer.combine(gemm(activations, layer.w2), handle=handle)[0]

    with deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 300, 2, 256, 128, x_sf_format=x_sf_format) as buffer:
        testing.fill_buffer(buffer, x, ids, weights)
        vllm = {"num_tokens_for_block_m": 7, "activation_alpha": 1, "activation_beta": 0.0}
        sglang = {"global_num_tokens": 900, "shared_l1_weights": None, "shared_l2_weights": None}
        recipe = {"recipe": (1, 1, 128 if x_sf_format == "fp32" else 32)}
        for options in ({}, vllm, sglang | recipe):
            fused = torch.empty_like(y)
            deep_gemm.fp8_fp4_mega_moe(fused, layer.l1, layer.l2, sym_buffer=buffer, activation_clamp=CLAMP, **options)
            assert_same_bits(fused, y)


def test_other_activations_reach_the_kernel(device):
    layer = Layer(device, variant=Variant("situ", None, 2.0, 3.0))
    x, ids, weights = inputs = layer.inputs(9)
    with deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 9, 2, 256, 128, activation="situ", device=device) as buffer:
        testing.fill_buffer(buffer, megamoe.quantize_fp8(x), ids, weights)
        y, packed = torch.empty_like(x), deep_gemm.transform_weights_for_mega_moe(layer.w1, layer.w2, "situ")
        deep_gemm.fp8_fp4_mega_moe(y, *packed, buffer, **layer.options)
    assert_same_bits(y, layer.expected(inputs))


def test_the_casts_agree_with_the_quantizers(device, generator):
    x = torch.randn(128, 256, device=device, generator=generator).bfloat16()
    for got, x_sf_format in [
        (per_token_cast_to_fp8(x, use_ue8m0=True, gran_k=32, use_packed_ue8m0=True), "ue8m0"),
        (per_token_cast_to_fp8(x, use_ue8m0=False), "fp32"),
    ]:
        for part, expected in zip(got, megamoe.quantize_fp8(x, x_sf_format), strict=True):
            assert_same_bits(part, expected)
    expected = reference.dequantize_mxfp4(*megamoe.quantize_mxfp4(x[None]))[0]
    codes, scales = per_token_cast_to_fp4(x, use_ue8m0=True, gran_k=32)
    packed = deep_gemm.transform_sf_into_required_layout(scales, 128, 256, (1, 32))
    assert (codes.dtype, packed.dtype, packed.stride()) == (torch.int8, torch.int32, (1, 128))
    assert torch.equal(reference.dequantize_mxfp4(codes, packed), expected)
    assert torch.equal(packed, per_token_cast_to_fp4(x, True, 32, use_packed_ue8m0=True)[1])
    assert testing.relative_error(reference.dequantize_mxfp4(*per_token_cast_to_fp4(x, False)), x) < 0.15
    assert deep_gemm.testing.calc_diff(x, x) == 0 and deep_gemm.testing.calc_diff(x, -x) == pytest.approx(2)


def test_an_unsupported_option_raises(device, ep_buffer):
    layer = Layer(device)
    x, ids, weights = layer.inputs(4)
    fp8, y, ends = megamoe.quantize_fp8(x), torch.zeros_like(x), torch.zeros(8, dtype=torch.int32, device=device)
    sizes = {"num_max_tokens_per_rank": 4, "hidden": 256, "num_topk": 2}
    with layer.buffer(4) as buffer:
        calls = [
            (
                lambda **options: deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 4, 2, 256, 128, **options),
                {"num_shared_experts": -1, "mma_type": "bf16xbf16", "activation": "relu", "use_fp8_dispatch": False},
            ),
            (
                lambda **options: deep_gemm.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, **options),
                {"activation": "relu", "recipe": (1, 1, 16), "l1_alphas": weights},
            ),
            (
                lambda **options: deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
                    fp8, layer.w1, y, ends, **{"use_psum_layout": True} | options
                ),
                {"use_psum_layout": False, "recipe": (1, 128, 128), "recipe_a": (1, 128)},
            ),
            (
                lambda **options: deep_ep.ElasticBuffer(None, **sizes, **options),
                {"use_fp8_dispatch": False, "use_logfmt": True},
            ),
            (
                lambda **options: ep_buffer.dispatch(fp8, ids, weights, num_experts=8, **{"do_expand": True} | options),
                {"do_expand": False, "do_cpu_sync": True, "expert_alignment": 1, "do_zero_padding": True},
            ),
            (lambda **options: ep_buffer.combine(y, None, **options), {"bias": y, "topk_weights": weights}),
            (
                lambda **options: tilelang_ops.swiglu_apply_weight_to_fp8(x, None, None, **options),
                {"num_per_channels": 128, "round_scale": False, "ue8m0_scale": False, "output_bf16": True},
            ),
            (lambda **options: do_bench(list, **options), {"backend": "cupti", "rep": 100, "quantiles": [0.5]}),
        ]
        for call, wrong in calls:
            for name, value in wrong.items():
                with pytest.raises((NotImplementedError, TypeError, ValueError), match=f"^{name} is| got {name},"):
                    call(**{name: value})
        with pytest.raises(ValueError, match='create it with x_sf_format="fp32"'):
            deep_gemm.fp8_fp4_mega_moe(y, layer.l1, layer.l2, buffer, recipe=(1, 1, 128))
    with pytest.raises(ValueError, match=r"sf\[0, 0\] is 3.0"):
        deep_gemm.transform_sf_into_required_layout(torch.full((2, 4), 3.0), 2, 128, (1, 32))
    assert not y.any()
    # vLLM takes a keyword in the signature for a feature that works.
    assert "l1_alphas" not in inspect.signature(deep_gemm.fp8_fp4_mega_moe).parameters


def test_block_fp8_with_a_shared_expert(device):
    layer = Layer(device, storage=Storage("block_fp8", "block_fp8"))
    inputs, options = layer.inputs(9), {"mma_type": "fp8xfp8", "num_shared_experts": 1, "x_sf_format": "fp32"}
    x, y = megamoe.quantize_fp8(inputs.x, "fp32"), torch.empty_like(inputs.x)
    with deep_gemm.get_symm_buffer_for_mega_moe(None, 8, 9, 2, 256, 128, device=device, **options) as buffer:
        testing.fill_buffer(buffer, x, *inputs[1:])
        weights = deep_gemm.transform_weights_for_mega_moe(layer.w1, layer.w2)
        deep_gemm.fp8_fp4_mega_moe(y, *weights, buffer, recipe=(128, 128, 128), **layer.options)
        assert_same_bits(y, layer.call(inputs._replace(x=x), buffer))


@pytest.mark.gpu
def test_a_kernel_that_never_ran_has_no_time(gpu):
    with pytest.raises(ValueError, match="matches 0 kernels"):
        deep_gemm.testing.bench_kineto(lambda: torch.ones(4, device=gpu), "mega_moe", num_tests=2)


def test_a_buffer_is_made_by_its_class(device):
    layer = Layer(device)
    inputs = layer.inputs(5)
    with deep_gemm.SymmBuffer(None, 8, 5, 2, 256, 128, 2, "fp8xfp4", "swiglu", None, device=device) as buffer:
        assert isinstance(buffer, deep_gemm.SymmBuffer) and buffer.config.num_shared_experts == 2
        assert_same_bits(layer.call(inputs, buffer), layer.expected(inputs))
    with pytest.raises(NotImplementedError, match=r"^mma_type is"):
        deep_gemm.SymmBuffer(None, 8, 5, 2, 256, 128, mma_type="bf16xbf16")


def test_the_keywords_of_the_newer_elastic_buffer_change_no_result(device, ep_buffer):
    x, ids, weights = Layer(device).inputs(40)
    hints = {"allow_hybrid_mode": True, "allow_multiple_reduction": True, "prefer_overlap_with_compute": True}
    tuned = deep_ep.ElasticBuffer(
        None, 1 << 20, num_max_tokens_per_rank=300, hidden=256, num_topk=2, num_allocated_qps=4, sl_idx=3, **hints
    )
    options = {"num_sms": 8, "num_qps": 2, "async_with_compute_stream": True, "allocate_on_comm_stream": True}
    results = []
    for buffer, more in ((ep_buffer, {}), (tuned, options | {"previous_event": tuned.capture()})):
        _, _, factors, handle, event = buffer.dispatch(
            megamoe.quantize_fp8(x), ids, weights, num_experts=8, num_max_tokens_per_rank=64, do_expand=True, **more
        )
        with event:
            y, _, event = buffer.combine(factors[:, None].expand(-1, 256).bfloat16(), handle, **more)
        event.current_stream_wait()
        results.append(y)
    assert_same_bits(*results)
    assert torch.allclose(results[1][:, 0].float(), weights.sum(1), rtol=0.02)
    assert device.type == "cpu" or event.event is not None
