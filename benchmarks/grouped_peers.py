"""Layers made of a peer's grouped GEMMs, for the encodings that no fused peer reads.

None dispatches or combines between ranks, and only PyTorch's sorts the routes in the timed call. That flatters them.
"""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cases import Batch, Call, Experts, MakeCall
from torch.nn.functional import grouped_mm, silu

HUMMING_SCHEMAS: dict[str, dict[str, Any]] = {
    "int4": {"b_dtype": "uint4", "weight_scale_group_size": 32},
    "nvfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_group_size": 16},
    "row_fp8": {"b_dtype": "float8e4m3", "weight_scale_group_size": 0},
}
_DEEP_GEMM_TILE_ROWS = 128


@torch.compile(dynamic=True)
def _swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, 1)
    return (silu(gate) * up).bfloat16()


@torch.compile(dynamic=True)
def _combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, topk: int) -> torch.Tensor:
    """`places` is the row of each of a token's slots."""
    total = rows[places[:, 0]].float() * weights[:, 0, None]
    for slot in range(1, topk):
        total = total + rows[places[:, slot]].float() * weights[:, slot, None]
    return total.bfloat16()


def compiled_pytorch(experts: Experts) -> MakeCall:
    @torch.compile(dynamic=False)
    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, w1: Any, w2: Any) -> torch.Tensor:
        sorted_ids, slots = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
        gate, up = grouped_mm(x[slots // ids.shape[1]], w1.mT, offs=ends).chunk(2, 1)
        rows = grouped_mm(silu(gate) * up, w2.mT, offs=ends)
        return torch.sum(rows[slots.argsort()].unflatten(0, ids.shape) * weights[:, :, None], 1).bfloat16()

    def make_call(batch: Batch) -> Call:
        torch.compiler.reset()  # Or it would stop compiling after a few sizes.
        ids = batch.topk_idx.int()
        return lambda: layer(batch.x, ids, batch.topk_weights, experts.w1, experts.w2)

    return make_call


def deep_gemm(experts: Experts) -> MakeCall:
    gemm = importlib.import_module("deep_gemm").m_grouped_bf16_gemm_nt_contiguous

    def make_call(batch: Batch) -> Call:
        ids = batch.topk_idx.flatten()
        counts, (sorted_ids, slots) = ids.bincount(minlength=experts.count), ids.sort()
        padding = -counts % _DEEP_GEMM_TILE_ROWS
        rows = (padding.cumsum(0) - padding)[sorted_ids] + torch.arange(len(slots), device=ids.device)
        layout = torch.arange(experts.count, device=ids.device).repeat_interleave(counts + padding).int()
        tokens = torch.zeros_like(layout).long().index_put_((rows,), slots // experts.topk)
        places = rows[slots.argsort()].view_as(batch.topk_idx)
        gate_up, down = (batch.x.new_empty(len(layout), n) for n in (2 * experts.intermediate, experts.hidden))

        def call() -> torch.Tensor:
            gemm(batch.x[tokens], experts.w1, gate_up, layout)
            gemm(_swiglu(gate_up), experts.w2, down, layout)
            return _combine(down, places, batch.topk_weights, experts.topk)

        return call

    return make_call


def _humming(name: str) -> Any:
    return importlib.import_module(f"humming.{name}")


def _humming_matrix(experts: Experts, stored: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    codes, scales, *factors = stored
    schema, takes_fp8 = dict(HUMMING_SCHEMAS[experts.encoding]), experts.token_type.has_scales
    tensors = {"weight": codes.view(torch.int32), "weight_scale": scales.bfloat16() if takes_fp8 else scales}
    if factors:
        tensors["weight_scale_2"], schema["weight_scale_2_type"] = factors[0][:, 0], "tensor"
    config, packed = _humming("transform").prepare_and_transform_humming_tensors(
        tensors,
        shape_n=codes.shape[1],
        shape_k=codes.shape[2] * (1 if takes_fp8 else 2),
        num_experts=len(codes),
        torch_dtype=torch.bfloat16,
        device=experts.device.index,
        weight_schema=_humming("schema").HummingWeightSchema(**schema),
        input_schema=_humming("schema").HummingInputSchema(a_dtype="float8e4m3" if takes_fp8 else "bfloat16"),
    )[:2]
    return config, packed


def humming(experts: Experts, kind: str) -> MakeCall:
    """`kind` is its gemm_type: "indexed" gathers the tokens itself."""
    _humming("ops.utils").init_humming_launcher()
    forward, gpu = _humming("forward"), experts.device.index
    locks = torch.zeros(_humming("ops").get_stream_k_locks_numel(gpu), dtype=torch.int32, device=experts.device)
    matrices = [_humming_matrix(experts, stored) for stored in (experts.w1, experts.w2)]

    def make_gemm(batch: Batch, index: int) -> Any:
        (config, packed), num_rows = matrices[index], batch.topk_idx.numel()
        tuning = _humming("tune").get_heuristics_config(config, shape_m=num_rows, device=gpu, gemm_type=kind)
        settings = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
        with torch.cuda.device(gpu):
            _humming("kernel.humming").HummingKernel.prepare_kernels(config.to_str(), *settings.values(), gpu)
        routes = _humming("testing.data").generate_moe_tensors(
            batch.topk_idx.int(), experts.count, kind, block_size_config=int(tuning["block_shape"][0])
        )
        keywords = dict(
            zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), routes[1:], strict=True)
        )
        keywords |= {"top_k": experts.topk if (kind, index) == ("indexed", 0) else 1, **settings, **packed}
        out = batch.x.new_empty(num_rows, experts.hidden if index else 2 * experts.intermediate)

        def gemm(rows: torch.Tensor, **activation: str) -> torch.Tensor:
            values, _, scales, *_ = forward.may_process_input(config, rows, **activation)
            forward.humming_forward(config, inputs=values, input_scale=scales, outputs=out, locks=locks, **keywords)
            return out

        return gemm

    def make_call(batch: Batch) -> Call:
        with ThreadPoolExecutor() as pool:  # Each compiles a kernel.
            up, down = pool.map(make_gemm, (batch, batch), (0, 1))
        slots = batch.topk_idx.flatten().argsort(stable=True)
        places = torch.arange(len(slots), device=slots.device) if kind == "indexed" else slots.argsort()
        places, tokens = places.view_as(batch.topk_idx), slots // experts.topk

        def call() -> torch.Tensor:
            gate_up = up(batch.x if kind == "indexed" else batch.x[tokens])
            rows = down(gate_up, activation_type="binary_split", activation_impl="a / (1.0f + __expf(-a)) * b")
            return _combine(rows, places, batch.topk_weights, experts.topk)

        return call

    return make_call
