// A whole block as a team, as far as the kernels that use one need: see core/team.h.
#pragma once

#include "device/memory_model.cuh"

namespace megamoe {

struct BlockTeam {
  static constexpr int kWarps = 32, kSize = kWarps * kWarpThreads;

  MEGAMOE_DEVICE int lane() const { return threadIdx.x; }
  MEGAMOE_DEVICE void sync() const { __syncthreads(); }
  MEGAMOE_DEVICE void add(uint32_t* word, uint32_t value) const { atomicAdd(word, value); }
  MEGAMOE_DEVICE int exchange(int* word, int value) const { return atomicExch(word, value); }

  MEGAMOE_DEVICE uint32_t sum_before(uint32_t value, uint32_t limit) const {
    __shared__ uint32_t totals[kWarps];
    const WarpTeam warp;
    const uint32_t in_warp = warp.sum_before(value, limit);
    __syncthreads();
    if (warp.lane() == warp.kSize - 1) totals[threadIdx.x / warp.kSize] = lesser(in_warp + value, limit);
    __syncthreads();
    const uint32_t before = warp.sum_before(totals[warp.lane()], limit);
    return lesser(__shfl_sync(kWholeWarp, before, threadIdx.x / warp.kSize) + in_warp, limit);
  }
};

}  // namespace megamoe
