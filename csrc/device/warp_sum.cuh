// A warp that can also add up its lanes.
#pragma once

#include "device/memory_model.cuh"

namespace megamoe {

struct SummingWarp : WarpTeam {
  // Every lane gets the same bits.
  MEGAMOE_DEVICE float sum(float value) const {
    for (int distance = kSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
    return value;
  }
};

}  // namespace megamoe
