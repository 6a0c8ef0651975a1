// For kernels that give each row, or other small job, to one warp.
#pragma once

#include "device/memory_model.cuh"

namespace megamoe::kernels {

constexpr int kRowWarps = 4;
constexpr int kRowThreads = kRowWarps * kWarpThreads;

inline int grid_for(int64_t num_rows) { return clamped<int64_t>(ceil_div<int64_t>(num_rows, kRowWarps), 1, 2048); }

template <class Run>
MEGAMOE_DEVICE void for_each_row(int64_t num_rows, Run run) {
  for (int64_t row = blockIdx.x * kRowWarps + warp_index(); row < num_rows; row += gridDim.x * kRowWarps) run(row);
}

}  // namespace megamoe::kernels
