// The fused kernel's first epilogue: the activation, quantized with a scale each 32.
#pragma once

#include "core/rank.h"
#include "device/quantize.cuh"
#include "epilogue/output_stage.cuh"

namespace megamoe::epilogue {

// For gated weights: calls store(token, half, piece, exists) with both halves of each token's group.
template <class Function, class Store>
MEGAMOE_DEVICE void activate_groups(const OutputSlab& slab, Function function, Store store) {
  const int half = slab.thread % 2;
  // Whole warps take part, because quantizing shuffles.
#pragma unroll 1
  for (int first = WarpTeam().first(slab.thread / kWarpThreads) * 16; first < greater(slab.num_tokens, 1);
       first += kWarpgroupThreads / 2) {
    const int wanted = first + slab.thread % kWarpThreads / 2, token = wanted < slab.num_tokens ? wanted : 0;
    const Bf16Piece gate{{slab.chunk(token, 2 * half), slab.chunk(token, 2 * half + 1)}};
    const Bf16Piece up{{slab.chunk(token, 4 + 2 * half), slab.chunk(token, 5 + 2 * half)}};
    store(wanted, half, activate(function, gate, up, slab.tag<float>(token)), wanted < slab.num_tokens);
  }
}

// Leaves them in the rank's ring, from `first_row` on.
MEGAMOE_DEVICE void store_activations(const OutputSlab& slab, const Activation& activation, const Rank& rank,
                                      int first_row) {
  const auto store = [&](int token, int half, const Piece& piece, bool exists) {
    const size_t at = rank.activation_group(first_row + token, slab.first_weight_row / kSlabRows);
    auto* codes = reinterpret_cast<uint4*>(rank.own(rank.layout.activations)) + 2 * at + half;
    ptx::store_global_if(exists, codes, bits_as<uint4>(piece.codes));
    ptx::store_global_if(exists && half == 0, rank.own(rank.layout.activation_exponents) + at,
                         scale_to_exponent(piece.scale));
  };
  with_activation(activation, [&](auto function) { activate_groups(slab, function, store); });
}

}  // namespace megamoe::epilogue
