// While a call's routes are on their way, HBM is idle. So a light call fetches part of GEMM 1's weights into L2: the
// shared expert's, or else those of local experts that this rank's own tokens chose. It only affects speed.
#pragma once

#include "core/portable.h"

namespace megamoe {

// A worker's chunks lie apart, so that HBM stays busy with the gaps while the GEMM reads them from L2.
struct WeightPrefetch {
  static constexpr uint32_t kExperts = 4;  // So many workers take the same part of different experts.

  const uint8_t* weights = nullptr;
  uint32_t expert_bytes = 0;  // zero for the shared expert
  uint32_t stride = 0, chunk_bytes = 0;
  uint32_t num_chunks = 0;  // of each worker
  uint32_t cycles_per_chunk = 0;

  // Workers that have the same expert fill each other's gaps.
  MEGAMOE_INLINE const uint8_t* first_chunk(uint32_t expert, uint32_t worker) const {
    const uint32_t steps = worker / kExperts * kExperts * num_chunks + worker % kExperts;
    return weights + size_t(expert) * expert_bytes + steps * (stride / kExperts);
  }
};

}  // namespace megamoe
