// Chooses how a fused call prefetches its weights: see core/weight_prefetch.h.
#pragma once

#include "core/calls.h"
#include "formats/table.h"

namespace megamoe::kernels {

inline uint32_t bytes_of_an_expert(const PackedWeights& weights) {
  return with_format(weights.encoding, [&]<class Format>(Format) -> uint32_t {
    if constexpr (Format::kSource == BlockSource::kInPlace) return weights.num_rows * weights.k * sizeof(Bf16);
    return weights.block<Format>(1, 0, 0) - weights.blocks;
  });
}

// A heavier call needs HBM for its own tokens meanwhile.
inline WeightPrefetch plan_prefetch(const FusedCall& call, const Rank& rank) {
  constexpr int kMostTokens = 256;
  const uint32_t slots = call.inputs.routing.num_tokens * rank.shape.topk, experts = rank.shape.local_experts;
  if (slots == 0 || (!call.estimate.is_light && call.inputs.routing.num_tokens > kMostTokens)) return {};
  // If the peers' batches are like this rank's, six in seven experts then have a token.
  const bool most_are_used = slots >= 2 * experts && experts >= WeightPrefetch::kExperts;
  const PackedWeights& up = call.weights(Layer::kUp, call.has_shared());
  return WeightPrefetch::of(up.blocks, bytes_of_an_expert(up), call.has_shared(), call.has_shared() || most_are_used,
                            rank.num_workers);
}

}  // namespace megamoe::kernels
