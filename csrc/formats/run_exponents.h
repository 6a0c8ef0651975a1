// The power-of-two scales of an MX encoding on BF16 tokens, which follow a block's codes: for each quad, its upper
// row's two exponents and then its lower row's.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

template <uint32_t kFirstByte>
class RunExponents {
  static constexpr uint32_t kLeastScale = 0x0040;  // 2^-127, which is subnormal

 public:
  static constexpr uint32_t kEnd = kFirstByte + kBlockRows * NibbleBlock::kRuns;

  MEGAMOE_INLINE static uint32_t at(int row, int run) {
    return kFirstByte + NibbleBlock::place_of(row) * NibbleBlock::kRuns + run;
  }
  static float scale(const uint8_t* block, int row, int run) {
    return bf16_to_float(greater<uint32_t>(block[at(row, run)] << 7, kLeastScale));
  }

#ifdef __CUDACC__
  uint32_t bytes;

  MEGAMOE_DEVICE static RunExponents load(uint32_t block, int slab, int thread) {
    return {ptx::load_shared<uint32_t>(block + kFirstByte + NibbleBlock::quad_of(slab, thread) * sizeof(uint32_t))};
  }

  // Scales a pair whose bits read as a BF16 that is 2^kShortfall times too small. One factor could overflow.
  template <int kShortfall>
  MEGAMOE_DEVICE uint32_t apply(uint32_t pair, int step, int half) const {
    const uint32_t both = __vmaxu2((step / 2 ? bytes >> 1 : bytes << 7) & 0x7F807F80, kLeastScale * 0x10001);
    return ptx::multiply_pairs(ptx::multiply_pairs(pair, ((127 + kShortfall) << 7) * 0x10001), ptx::twice(both, half));
  }
#endif
};

}  // namespace megamoe
