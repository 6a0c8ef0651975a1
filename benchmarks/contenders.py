"""Each way to run the layer. A contender prepares its weights once, and then makes a call for each batch."""

import importlib
import types
from collections.abc import Callable

import grouped_peers
import megamoe
import torch
from cases import CLAMP, Batch, Call, Experts, MakeCall
from megamoe import testing
from megamoe._runtime.checks import Packed, Weights

Pair = tuple[torch.Tensor, torch.Tensor]

_FLASHINFER_CAPACITY_STEP, _FLASHINFER_TOP_EXPONENT = 384, 126


def fused_call(batch: Batch, buffer: megamoe.SymmBuffer, weights: tuple[Packed, Packed] | None = None) -> Call:
    l1, l2 = weights or (batch.experts.l1, batch.experts.l2)
    y = torch.empty_like(batch.x)
    testing.fill_buffer(buffer, batch.tokens, batch.topk_idx, batch.topk_weights)

    def call() -> torch.Tensor:
        megamoe.fp8_fp4_mega_moe(y, l1, l2, buffer, activation_clamp=batch.experts.clamp)
        return y

    return call


def fused(experts: Experts) -> MakeCall:
    return lambda batch: fused_call(batch, experts.buffer(len(batch.x)))


def _from_tensors(experts: Experts, function: Callable[..., torch.Tensor], quantized: bool) -> MakeCall:
    def make_call(batch: Batch) -> Call:
        x, buffer = batch.tokens if quantized else batch.x, experts.buffer(len(batch.x))
        return lambda: function(
            x, batch.topk_idx, batch.topk_weights, experts.l1, experts.l2, buffer, activation_clamp=experts.clamp
        )

    return make_call


def _dequantized(weights: Weights, convert: Callable[[torch.Tensor], Pair | tuple[torch.Tensor]]) -> list[torch.Tensor]:
    converted = [convert(megamoe.reference.dequantize_mxfp4(*expert)) for expert in zip(*weights, strict=True)]
    return [torch.stack(parts) for parts in zip(*converted, strict=True)]


def _to_block_fp8(weights: torch.Tensor) -> Pair:
    # Power-of-two scales keep these weights exact, so that every contender has the same reference.
    rows, k = weights.shape
    whole = torch.nn.functional.pad(weights.float(), (0, -k % 128, 0, -rows % 128))
    blocks = whole.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    return (blocks / scales).to(torch.float8_e4m3fn).view(whole.shape)[:rows, :k], scales[:, 0, :, 0]


def block_fp8_weights(experts: Experts) -> list[Pair]:
    return [(values, scales) for values, scales in (_dequantized(w, _to_block_fp8) for w in (experts.w1, experts.w2))]


def fused_block_fp8(experts: Experts) -> MakeCall:
    l1, l2 = block_fp8_weights(experts)
    weights = megamoe.transform_weights_for_mega_moe(l1, l2)
    return lambda batch: fused_call(batch, experts.buffer(len(batch.x)), weights)


def fused_portable(experts: Experts) -> MakeCall:
    return lambda batch: megamoe.use_backend("portable")(fused(experts)(batch))


def _deep_gemm(experts: Experts, block_fp8: bool) -> MakeCall:
    deep_gemm = importlib.import_module("deep_gemm")
    if block_fp8:
        weights = block_fp8_weights(experts)
    else:
        weights = [
            (codes.view(torch.int8), scales.view(torch.int32).mT.contiguous().mT)
            for codes, scales in (experts.w1, experts.w2)
        ]
    l1, l2 = deep_gemm.transform_weights_for_mega_moe(*weights)
    alone = types.SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
    group = experts.device_group if experts.group else alone

    def make_call(batch: Batch) -> Call:
        sizes = (experts.total, len(batch.x), experts.topk, experts.hidden, experts.intermediate)
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(group, *sizes, mma_type="fp8xfp8" if block_fp8 else "fp8xfp4")
        values, scales = megamoe.quantize_fp8(batch.x, "fp32")
        testing.fill_buffer(buffer, (values, scales.view(buffer.x_sf.dtype)), batch.topk_idx, batch.topk_weights)
        y = torch.empty_like(batch.x)

        def call() -> torch.Tensor:
            deep_gemm.fp8_fp4_mega_moe(y, l1, l2, buffer, activation_clamp=CLAMP)
            return y

        return call

    return make_call


def deep_ep(experts: Experts, waits: bool) -> MakeCall:
    """DeepEP's dispatch and combine around DeepGEMM's grouped GEMMs, in block FP8, which they have on Hopper.

    Unless the host `waits` for the counts, the activation runs on rows for the worst routing.
    """
    exchange, gemms = importlib.import_module("deep_ep"), importlib.import_module("deep_gemm")
    w1, w2 = block_fp8_weights(experts)
    alignment = gemms.get_mk_alignment_for_contiguous_layout()

    def gemm(rows: Pair, weights: Pair, ends: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(rows[0]), weights[0].shape[1], dtype=torch.bfloat16, device=experts.device)
        gemms.m_grouped_fp8_gemm_nt_contiguous(rows, weights, out, ends, use_psum_layout=True)
        return out

    def make_call(batch: Batch) -> Call:
        sizes = {"num_max_tokens_per_rank": len(batch.x), "hidden": experts.hidden, "num_topk": experts.topk}
        buffer = exchange.ElasticBuffer(experts.device_group, **sizes, use_fp8_dispatch=True)
        x, routing = (
            megamoe.quantize_fp8(batch.x, "fp32"),
            {"topk_idx": batch.topk_idx, "topk_weights": batch.topk_weights},
        )
        layout = {"expert_alignment": alignment, "do_expand": True, "do_cpu_sync": waits}

        def call() -> torch.Tensor:
            rows, _, weights, handle, _ = buffer.dispatch(x, **routing, num_experts=experts.total, **layout)
            ends = handle.psum_num_recv_tokens_per_expert
            activations = _weighted_swiglu_in_fp8(gemm(rows, w1, ends), weights)
            y: torch.Tensor = buffer.combine(gemm(activations, w2, ends), handle=handle)[0]
            return y

        return call

    return make_call


@torch.compile(dynamic=True)
def _weighted_swiglu_in_fp8(gate_up: torch.Tensor, weights: torch.Tensor) -> Pair:
    gate, up = gate_up.float().chunk(2, 1)
    hidden = torch.nn.functional.silu(gate.clamp(max=CLAMP)) * up.clamp(-CLAMP, CLAMP) * weights[:, None]
    groups = hidden.unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / 448
    return (groups / scales).to(torch.float8_e4m3fn).flatten(1), scales[..., 0]


def flashinfer(experts: Experts) -> MakeCall:
    peer = importlib.import_module("flashinfer.megamoe")
    (w1, l1_factors), (w2, l2_factors) = map(_as_flashinfer_stores, (experts.w1, experts.w2))
    l1, l2 = peer.transform_mxfp4_weights_for_mega_moe(w1, w2)

    def make_call(batch: Batch) -> Call:
        capacity = -(-len(batch.x) // _FLASHINFER_CAPACITY_STEP) * _FLASHINFER_CAPACITY_STEP
        sizes = experts.total, capacity, experts.topk, experts.hidden, experts.intermediate
        buffer, y = (
            peer.MegaMoESymmBuffer(experts.device_group, *sizes, activation_clamp=CLAMP),
            torch.empty_like(batch.x),
        )
        buffer.stage(*megamoe.quantize_fp8(batch.x, "fp32"), batch.topk_idx, batch.topk_weights)

        def call() -> torch.Tensor:
            factors = {"l1_global_scales": l1_factors, "l2_global_scales": l2_factors}
            peer.mxfp4_mega_moe(y, l1, l2, buffer, **factors)
            return y

        return call

    return make_call


def _as_flashinfer_stores(weights: Weights) -> tuple[Pair, torch.Tensor]:
    """The same values. Its scales have a narrow range, so a factor for each expert supplies the rest."""
    codes, exponents = weights
    nibbles = torch.stack([codes & 15, codes >> 4], -1).view(*codes.shape[:2], -1, 2, 4)
    reordered = (nibbles[..., 0, :] << 4 | nibbles[..., 1, :]).flatten(2)  # Byte b of a word has K = b and b + 4.
    shift = _FLASHINFER_TOP_EXPONENT - int(exponents.max())
    return (reordered, exponents + shift), torch.full((len(codes),), 2.0**-shift, device=codes.device)


def pytorch(experts: Experts) -> MakeCall:
    (w1,), (w2,) = (_dequantized(pair, lambda w: (w.bfloat16(),)) for pair in (experts.w1, experts.w2))
    ids = torch.arange(experts.count, device=experts.device)

    def layer(batch: Batch) -> torch.Tensor:
        sorted_ids, slots = batch.topk_idx.flatten().sort()
        ends = torch.searchsorted(sorted_ids, ids, right=True, out_int32=True)
        gate, up = torch.nn.functional.grouped_mm(batch.x[slots // experts.topk], w1.mT, offs=ends).chunk(2, 1)
        hidden = torch.nn.functional.silu(gate.clamp(max=CLAMP)) * up.clamp(-CLAMP, CLAMP)
        hidden *= batch.topk_weights.flatten()[slots, None]
        rows = torch.nn.functional.grouped_mm(hidden, w2.mT, offs=ends)
        return rows[slots.argsort()].view(-1, experts.topk, experts.hidden).sum(1)

    return lambda batch: lambda: layer(batch)


CONTENDERS: dict[str, Callable[[Experts], MakeCall]] = {
    "fused": fused,
    "fused-bf16-in": lambda experts: _from_tensors(experts, megamoe.moe, quantized=False),
    "fused-block-fp8": fused_block_fp8,
    "fused-portable": fused_portable,
    "unfused": lambda experts: _from_tensors(experts, megamoe.unfused.moe, quantized=True),
    "vllm-mxfp4": lambda experts: _deep_gemm(experts, block_fp8=False),
    "vllm-block-fp8": lambda experts: _deep_gemm(experts, block_fp8=True),
    "flashinfer-mxfp4": flashinfer,
    "deepep-prefill": lambda experts: deep_ep(experts, waits=True),
    "deepep-decode": lambda experts: deep_ep(experts, waits=False),
    "pytorch-bf16": pytorch,
    "pytorch-compiled": grouped_peers.compiled_pytorch,
    "deepgemm-grouped": grouped_peers.deep_gemm,
    "humming-indexed": lambda experts: grouped_peers.humming(experts, "indexed"),
    "humming-grouped": lambda experts: grouped_peers.humming(experts, "grouped_contiguous"),
}
OURS = ("fused", "fused-bf16-in", "fused-block-fp8", "fused-portable", "unfused")
_DEEP_EP = ("deepep-prefill", "deepep-decode")
# Those that exchange tokens between ranks.
ACROSS_RANKS = ("fused", "fused-block-fp8", "unfused", "vllm-mxfp4", "vllm-block-fp8", "flashinfer-mxfp4", *_DEEP_EP)
# The module of each peer, and the function that it must have.
_PEERS = {
    "vllm": ("deep_gemm", "fp8_fp4_mega_moe"),
    "flashinfer": ("flashinfer.megamoe", "mxfp4_mega_moe"),
    "deepep": ("deep_ep", "ElasticBuffer"),
    "deepgemm": ("deep_gemm", "m_grouped_bf16_gemm_nt_contiguous"),
    "humming": ("humming.forward", "humming_forward"),
}
_FOR_ANY_ENCODING = ("fused", "fused-bf16-in", "fused-portable", "unfused")
_FOR_ONE_ENCODING = {
    "mxfp4": (
        "fused-block-fp8",
        "vllm-mxfp4",
        "vllm-block-fp8",
        "flashinfer-mxfp4",
        *_DEEP_EP,
        "pytorch-bf16",
    ),
    "bf16": ("pytorch-compiled", "deepgemm-grouped"),
    **dict.fromkeys(grouped_peers.HUMMING_SCHEMAS, ("humming-indexed", "humming-grouped")),
}


def serves(name: str, encoding: str) -> bool:
    return name in _FOR_ANY_ENCODING or name in _FOR_ONE_ENCODING.get(encoding, ())


def why_missing(name: str, device: torch.device) -> str | None:
    peer = _PEERS.get(name.partition("-")[0])
    if device.type != "cuda" and (peer or name == "fused-portable"):
        return "it needs a GPU"
    if peer is None:
        return None
    torch.zeros(1, device=device)  # A peer's library uses the CUDA runtime that this loads.
    try:
        module = importlib.import_module(peer[0])
    except ImportError as error:
        return f"{error}; see third-party/README.md"
    return None if hasattr(module, peer[1]) else f"this {peer[0]} has no {peer[1]}; see third-party/README.md"
