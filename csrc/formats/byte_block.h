// A block of E4M3 codes for BF16 tokens.
//
// It has 16 bytes for each thread's upper row, and then the same for the rows eight below. A word is a step: its two
// pairs are K = 2 * (thread % 4) and the next, and the two eight further on.
#pragma once

#include "formats/fp8_tokens.h"
#include "formats/nibble_block.h"

namespace megamoe {

class ByteBlock {
 public:
  static constexpr int kK = NibbleBlock::kK;
  static constexpr int kShortfall = 120;  // A pair's bits read as BF16 values that are 2^kShortfall times too small.
  static constexpr uint32_t kBytes = kBlockRows * kK;

  // Packs one run of a row. Returns whether it has a NaN, which would read as 480.
  MEGAMOE_INLINE static bool pack_run(uint8_t* block, int row, int run, const Fp8* codes) {
    for (int step = 0; step < kGroupK / kStepK; ++step)
      for (int lane = 0; lane < 4; ++lane) {
        const Fp8* own = codes + step * kStepK + 2 * lane;
        reinterpret_cast<uint32_t*>(block)[word_index(row, run * 2 + step, lane)] =
            place(own[0], 0) | place(own[8], 1) | (place(own[1], 0) | place(own[9], 1)) << 16;
      }
    bool has_nan = false;
    for (int i = 0; i < kGroupK; ++i) has_nan |= (codes[i] & 0x7F) == 0x7F;
    return has_nan;
  }

  static float value(const uint8_t* block, int row, int k) {
    const uint32_t word = reinterpret_cast<const uint32_t*>(block)[word_index(row, k / kStepK, k % 8 / 2)];
    const Bf16 bits = pair(word, k % kStepK / 8) >> k % 2 * 16;
    return kFp8Values[(bits >> 8 & 0x80) | (bits >> 4 & 0x7F)];
  }

#ifdef __CUDACC__
  struct Words {
    uint4 rows[2];

    MEGAMOE_DEVICE static Words load(uint32_t block, int slab, int thread) {
      const uint32_t own = block + (slab * kSlabThreads + thread) * sizeof(uint4);
      return {{ptx::load_shared<uint4>(own), ptx::load_shared<uint4>(own + kBytes / 2)}};
    }

    // Sets the A operand of a step to scaled(pair, half).
    template <class Scaled>
    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4], Scaled scaled) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t words[] = {rows[i % 2].x, rows[i % 2].y, rows[i % 2].z, rows[i % 2].w};
        a[i] = scaled(pair(words[step], i / 2), i % 2);
      }
    }
  };
#endif

 private:
  static constexpr int kStepK = kK / kSteps;

  MEGAMOE_INLINE static uint32_t word_index(int row, int step, int lane) {
    return NibbleBlock::half_of(row) * (kBytes / 2) / sizeof(uint32_t) + (NibbleBlock::quad_of(row) * 4 + lane) * 4 +
           step;
  }
  // Pair 0 lies where a BF16 has those bits. Pair 1 fills the gaps.
  MEGAMOE_INLINE static uint32_t place(uint32_t code, int j) {
    const uint32_t bits = (code & 0x80) << 8 | (code & 0x7F) << 4;
    return j == 0 ? bits : (bits & 0x80F0) >> 4 | (bits & 0x0700) << 4;
  }
  MEGAMOE_INLINE static uint32_t pair(uint32_t word, int j) {
    return j == 0 ? word & 0x87F087F0 : (word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700);
  }
};

}  // namespace megamoe
