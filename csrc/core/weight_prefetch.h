// HBM is idle while the router chooses, and while a call's routes are on their way. So a small call fetches part of
// GEMM 1's weights into L2: the shared expert's, or else those of the first local experts that are likely to be used.
// It only affects speed, even if the kernel before is still writing the weights: its stores go to the same L2.
#pragma once

#include "core/portable.h"

namespace megamoe {

// A worker's chunks lie apart, so that HBM stays busy with the gaps while the GEMM reads them from L2.
struct WeightPrefetch {
  static constexpr uint32_t kExperts = 6;  // So many workers take the same part of different experts.
  static constexpr uint32_t kChunkBytes = 8192, kAlignment = 128;
  // On an H100 that is half of L2, and a third of it while the kernel before may still need the rest.
  static constexpr uint32_t kMostChunks = 24, kMostEarlyChunks = 16;

  const uint8_t* weights = nullptr;
  uint32_t expert_bytes = 0;  // zero for the shared expert
  uint32_t step = 0;
  uint32_t num_chunks = 0;    // of each worker
  uint32_t early_chunks = 0;  // that need not wait for the kernel before. With none, the routing picks the experts.

  // `bytes` are one expert's. If the first experts are `surely_used`, nothing waits for the routing.
  static WeightPrefetch of(const uint8_t* weights, uint32_t bytes, bool is_shared, bool surely_used,
                           uint32_t num_workers) {
    const uint32_t part_bytes = (bytes - lesser(bytes, +kChunkBytes)) / ceil_div(num_workers, +kExperts);
    const uint32_t num_chunks = lesser(+kMostChunks, part_bytes / kChunkBytes / (is_shared ? kExperts : 1));
    if (num_chunks == 0) return {};
    return {.weights = weights,
            .expert_bytes = is_shared ? 0 : bytes,
            .step = part_bytes / (num_chunks * kExperts) / kAlignment * kAlignment,
            .num_chunks = num_chunks,
            .early_chunks = surely_used ? kMostEarlyChunks : 0};
  }

  // Workers that have the same expert fill each other's gaps.
  MEGAMOE_INLINE const uint8_t* first_chunk(uint32_t expert, uint32_t worker) const {
    const uint32_t steps = worker / kExperts * kExperts * num_chunks + worker % kExperts;
    return weights + size_t(expert) * expert_bytes + steps * step;
  }
  MEGAMOE_INLINE uint32_t chunk_stride() const { return kExperts * step; }
};

}  // namespace megamoe
