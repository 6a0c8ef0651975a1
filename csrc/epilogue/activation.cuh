// The fused kernel's first epilogue: the activation, quantized with a scale each 32 or else staged for GEMM 2 as it is.
#pragma once

#include "core/rank.h"
#include "device/quantize.cuh"
#include "epilogue/output_stage.cuh"

namespace megamoe::epilogue {

// Two lanes share each group of 32 activations, of which a slab has one if it is gated, and otherwise two.
// Calls store(token, group, half, values, exists). A lane's values are chunks chunk_of(half, 0 and 1) of the group's 4.
template <class Function, class ChunkOf, class Store>
MEGAMOE_DEVICE void activate_groups(const OutputSlab& slab, Function function, ChunkOf chunk_of, Store store) {
  constexpr int kGroups = kIsGated<Function> ? 1 : 2;
  const int half = slab.thread % 2;
  // Whole warps take part, because quantizing shuffles.
#pragma unroll 1
  for (int first = WarpTeam().first(slab.thread / kWarpThreads) * 16; first < greater(slab.num_tokens, 1);
       first += kWarpgroupThreads / 2) {
    const int wanted = first + slab.thread % kWarpThreads / 2, token = wanted < slab.num_tokens ? wanted : 0;
    const auto piece = [&](int from) {
      return Bf16Piece{{slab.chunk(token, from + chunk_of(half, 0)), slab.chunk(token, from + chunk_of(half, 1))}};
    };
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const Bf16Piece gate = piece(4 * group), up = kIsGated<Function> ? piece(4) : gate;
      store(wanted, slab.first_weight_row / kSlabRows * kGroups + group, half,
            activate(function, gate, up, slab.tag<float>(token)), wanted < slab.num_tokens);
    }
  }
}

// Leaves them in the rank's ring, from `first_row` on, for the restager.
MEGAMOE_DEVICE void store_quantized_activations(const OutputSlab& slab, const Activation& activation, const Rank& rank,
                                                int first_row) {
  const auto chunk_of = [](int half, int i) { return 2 * half + i; };
  const auto store = [&](int token, int group, int half, const FloatPiece& values, bool exists) {
    const Piece piece = quantize(values);
    const size_t at = rank.activation_group(first_row + token, group);
    auto* codes = reinterpret_cast<uint4*>(rank.own(rank.layout.activations)) + 2 * at + half;
    ptx::store_global_if(exists, codes, bits_as<uint4>(piece.codes));
    ptx::store_global_if(exists && half == 0, rank.own(rank.layout.activation_exponents) + at,
                         scale_to_exponent(piece.scale));
  };
  with_activation(activation, [&](auto function) { activate_groups(slab, function, chunk_of, store); });
}

MEGAMOE_DEVICE void store_staged_activations(const OutputSlab& slab, const Activation& activation, const StagedRows& to,
                                             int first_row) {
  const auto chunk_of = [](int half, int i) { return half + 2 * i; };  // Each store of two lanes fills a sector.
  const auto store = [&](int token, int group, int half, const FloatPiece& values, bool exists) {
    const Bf16Piece rounded = Bf16Piece::of(values);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ptx::store_global_if(exists, to.chunk(group / 2, first_row + token, group % 2 * 4 + chunk_of(half, i)),
                           rounded.halves[i]);
  };
  with_activation(activation, [&](auto function) { activate_groups(slab, function, chunk_of, store); });
}

}  // namespace megamoe::epilogue
