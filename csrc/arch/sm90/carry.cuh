// The accumulator for FP8 operands that have no scales along K.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/hints.cuh"

namespace megamoe::sm90 {

// K blocks between two carries of the sum. Changing it changes every result's bits.
constexpr int kCarryPeriod = 8;

// FP8 wgmma truncates each product against the values sum, which shrinks large sums. So the upper
// bits of the sum are moved aside now and then, as BF16, and only the exact remainder stays.
template <int kWidth>
struct CarriedAccumulator {
  float values[kWidth / 2] = {};
  uint32_t carried[kWidth / 4] = {};

  MEGAMOE_DEVICE float2 total(int pair) const {
    // The halves belong to two tokens: each is masked, or one token's bits would depend on the other.
    const float2 upper = ptx::from_bf16_pair(carried[pair]);
    return {values[2 * pair] + upper.x, values[2 * pair + 1] + upper.y};
  }

  MEGAMOE_DEVICE void carry() {
#pragma unroll
    for (int pair = 0; pair < kWidth / 4; ++pair) {
      const float2 sum = total(pair);
      carried[pair] = ptx::prmt(__float_as_uint(sum.x), __float_as_uint(sum.y), 0x7632);
      const float2 upper = ptx::from_bf16_pair(carried[pair]);
      values[2 * pair] = sum.x - upper.x;
      values[2 * pair + 1] = sum.y - upper.y;
    }
  }

  MEGAMOE_DEVICE void pin() {
#pragma unroll
    for (float& sum : values) ptx::pin(sum);
#pragma unroll
    for (uint32_t& pair : carried) ptx::pin(pair);
  }
};

}  // namespace megamoe::sm90
