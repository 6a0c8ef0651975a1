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
inline WeightPrefetch plan_prefetch(const FusedCall& call, uint32_t num_workers) {
  // On an H100 that is up to a third of L2, at about the speed of HBM.
  constexpr uint32_t kChunkBytes = 8192, kChunks = 16, kBytesPerCycle = 14, kLeastExpertBytes = 1 << 20;
  constexpr uint32_t kStrideStep = WeightPrefetch::kExperts * kLineBytes;
  const PackedWeights& up = call.weights(Layer::kUp, call.has_shared());
  const uint32_t bytes = bytes_of_an_expert(up);
  if (!call.estimate.is_light || call.inputs.routing.num_tokens == 0 || bytes < kLeastExpertBytes) return {};
  const uint32_t num_strides = ceil_div(num_workers, WeightPrefetch::kExperts) * kChunks;
  const uint32_t stride = (bytes - kChunkBytes) / num_strides / kStrideStep * kStrideStep;
  return {.weights = up.blocks,
          .expert_bytes = call.has_shared() ? 0 : bytes,
          .stride = stride,
          .chunk_bytes = lesser(kChunkBytes, stride),
          .num_chunks = kChunks,
          .cycles_per_chunk = kChunkBytes / kBytesPerCycle};
}

}  // namespace megamoe::kernels
