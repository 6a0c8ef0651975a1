"""A random layer, and the checks that most tests make on it."""

import os
from unittest import mock

import megamoe
import pytest
import torch
from megamoe import testing
from megamoe.bench.models import Storage, Variant
from megamoe.formats.packed import select_experts

CLAMP = 10.0
CAPACITY = 384
GPU_TIMEOUT_S = float(os.environ.get("MEGAMOE_TEST_TIMEOUT_S", 5))  # A sanitizer needs more.
PATHS = [pytest.param(megamoe.moe, id="fused"), pytest.param(megamoe.unfused.moe, id="unfused")]


def assert_same_bits(got, expected):
    assert testing.describe_mismatch(got, expected) is None


def slice_inputs(inputs, rows):
    return testing.Inputs(*(part[rows] for part in inputs))


def own_experts(buffer):
    return slice(buffer.rank * buffer.num_local_experts, (buffer.rank + 1) * buffer.num_local_experts)


def case_layer(device, experts=8, topk=2):
    return Layer(device, experts, topk, hidden=512, intermediate=512)


class Layer:
    def __init__(self, device, experts=8, topk=2, hidden=256, intermediate=128, seed=0, variant=None, storage=None):
        self.device, self.experts, self.topk = device, experts, topk
        self.hidden, self.intermediate = hidden, intermediate
        self.generator = torch.Generator(device).manual_seed(seed)
        storage, variant = storage or Storage(), variant or Variant(activation_clamp=CLAMP)
        self.storage, self.gated = storage, variant.is_gated
        self.encoding = None if storage.routed in ("mxfp4", "block_fp8") else storage.routed  # as released calls do
        self.set_weights(
            *testing.random_experts(experts, hidden, intermediate, self.generator, storage.routed, self.gated)
        )
        self.options = variant.keywords(experts, hidden, intermediate, self.generator)

        self.share(storage.shared, intermediate)

    def share(self, encoding, intermediate):
        self.storage = self.storage._replace(shared=encoding)
        self.stored_shared, packed = self.storage.shared_keywords(self.hidden, intermediate, self.generator, self.gated)
        self.stored_shared.pop("shared_encoding", None)
        self.options |= packed

    def set_weights(self, w1, w2):
        self.w1, self.w2 = w1, w2
        self.l1, self.l2 = megamoe.transform_weights_for_mega_moe(w1, w2, encoding=self.encoding, gated=self.gated)

    def inputs(self, tokens, masked_ratio=0.0):
        return testing.random_inputs(tokens, self.hidden, self.experts, self.topk, self.generator, masked_ratio)

    def _sizes(self, capacity, options):
        experts = options.pop("num_slots", self.experts)
        options.setdefault("token_dtype", self.storage.token_type.dtype)
        options.setdefault("timeout_s", GPU_TIMEOUT_S if self.device.type == "cuda" else 60)
        return experts, max(capacity, 1), self.topk, self.hidden, self.intermediate, self.device

    def buffer(self, capacity, group=None, **options):
        return megamoe.get_symm_buffer_for_mega_moe(group, *self._sizes(capacity, options), **options)

    def ranks(self, num_ranks, capacity, **options):
        return megamoe.LocalRanks(num_ranks, *self._sizes(capacity, options), **options)

    def weights_of(self, buffer):
        return [select_experts(packed, own_experts(buffer)) for packed in (self.l1, self.l2)]

    def options_of(self, experts):
        return {
            name: value[experts] if name.endswith("bias") and value is not None else value
            for name, value in self.options.items()
        }

    def module(self, buffer, placement=None):
        """With its own copy of the weights."""
        slots = range(self.experts) if placement is None else placement
        own = list(slots[own_experts(buffer)])
        weights = [select_experts(packed, own) for packed in (self.l1, self.l2)]
        return megamoe.MegaMoE(buffer, *weights, **self.options_of(own), placement=placement)

    def expected(self, inputs):
        """The bits that any way of running these tokens must give."""
        with self.buffer(len(inputs.x)) as buffer:
            return self.call(inputs, buffer)

    def call(self, inputs, buffer, function=megamoe.moe, **options):
        return function(*inputs, *self.weights_of(buffer), buffer, **self.options_of(own_experts(buffer)) | options)

    def run(self, ranks, inputs, function=megamoe.moe, **options):
        return ranks.run(lambda buffer: self.call(inputs[buffer.rank], buffer, function, **options))

    def capture(self, ranks, inputs, function):
        """A graph of one call for each rank that has inputs, and the outputs that their replays write."""
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in inputs], []
        for graph, part, buffer in zip(graphs, inputs, ranks.buffers, strict=False):
            with torch.cuda.graph(graph):
                outputs.append(self.call(part, buffer, function))
        return graphs, outputs

    def reference(self, inputs, **options):
        options.pop("fast_math", None)
        options = {"encoding": self.encoding, "shared_encoding": self.storage.shared} | options
        return megamoe.reference.moe(*inputs, self.w1, self.w2, **self.options | self.stored_shared | options)

    def assert_matches_references(self, y, inputs, **options):
        limit = testing.reference_limit(*self.storage.encodings)
        assert testing.relative_error(y, self.reference(inputs, **options)) <= limit
        rounded = self.reference(inputs, rounded=True, **options)
        if not testing.relative_error(y, rounded) <= testing.ROUNDED_REFERENCE_LIMIT:
            self.assert_each_half_matches(y, inputs, **options)

    def assert_each_half_matches(self, y, inputs, **options):
        """A sum's last bit can tip an activation to the next FP8 code, which among few tokens does not average out.

        So this checks GEMM 1 alone, and lets the reference go on from its outputs. Each half gets half the limit.
        """
        limit, activate = testing.ROUNDED_REFERENCE_LIMIT / 2, megamoe.reference.activate
        outputs = self._first_gemms(inputs, self.options | options)

        def activate_ours(gate_up, *arguments):
            ours = next(outputs)
            assert testing.relative_error(ours, gate_up) <= limit
            return activate(ours, *arguments)

        with mock.patch.object(megamoe.reference, "activate", activate_ours):
            assert testing.relative_error(y, self.reference(inputs, rounded=True, **options)) <= limit

    def _first_gemms(self, inputs, options):
        """In the reference's order."""

        def gemm(x, weights, bias=None):
            count = torch.tensor([len(x)], dtype=torch.int32, device=self.device)
            return megamoe.unfused.grouped_gemm(x, weights, count, bias=bias)

        for expert in range(self.experts):
            own, rows = slice(expert, expert + 1), (inputs.topk_idx == expert).nonzero()[:, 0]
            if len(rows):
                bias = options.get("l1_bias")
                yield gemm(inputs.x[rows], select_experts(self.l1, own), None if bias is None else bias[own])
        yield gemm(inputs.x, options["shared_l1_weights"])

    def check(self, ranks, inputs, sample=None, **options):
        """Runs both paths on each rank's inputs, checks outputs and statistics, and returns the outputs."""
        all_ids = torch.cat([part.topk_idx.flatten() for part in inputs]).long()
        counts = torch.bincount(all_ids[(all_ids >= 0) & (all_ids < self.experts)], minlength=self.experts)

        def run(function):
            statistics = torch.full(
                (len(inputs), self.experts // len(inputs)), 7, dtype=torch.int32, device=self.device
            )
            outputs = [torch.full_like(part.x, torch.nan, memory_format=torch.contiguous_format) for part in inputs]
            ranks.run(
                lambda buffer: self.call(
                    inputs[buffer.rank],
                    buffer,
                    function,
                    cumulative_local_expert_recv_stats=statistics[buffer.rank],
                    out=outputs[buffer.rank],
                    **options,
                )
            )
            assert statistics.flatten().tolist() == (counts + 7).tolist()
            return outputs

        fused, unfused = run(megamoe.moe), run(megamoe.unfused.moe)
        for y, expected in zip(fused, unfused, strict=True):
            assert_same_bits(y, expected)
        joined = testing.Inputs(*(torch.cat(parts) for parts in zip(*inputs, strict=True)))
        rows = slice(None, None, max(1, len(joined.x) // sample) if sample else 1)
        self.assert_matches_references(torch.cat(fused)[rows], slice_inputs(joined, rows), **options)
        return fused
