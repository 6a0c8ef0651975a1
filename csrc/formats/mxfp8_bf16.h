// MXFP8 for BF16 tokens. A code times its scale is exact in BF16, down to 2^-133.
//
// Stored: as mxfp8.h has it, with exponents for each row.
// Packed: 16 bytes for each thread's upper row, and then the same for the rows eight below, followed by RunExponents.
// A word is a step: its two pairs are K = 2 * (thread % 4) and the next, and the two eight further on. Row scales are
// ones.
#pragma once

#include "formats/fp8_tokens.h"
#include "formats/run_exponents.h"

namespace megamoe {

class Mxfp8Bf16 : public FormatDefaults {
  static constexpr int kK = NibbleBlock::kK, kStepK = kK / kSteps, kShortfall = 120;
  static constexpr uint32_t kHalfBytes = kBlockRows / 2 * kK;
  using Exponents = RunExponents<2 * kHalfBytes>;

  MEGAMOE_INLINE static uint32_t word_index(int row, int step, int lane) {
    return NibbleBlock::half_of(row) * kHalfBytes / sizeof(uint32_t) + (NibbleBlock::quad_of(row) * 4 + lane) * 4 +
           step;
  }
  // Pair 0 lies where its bits read as a BF16, 2^kShortfall times too small. Pair 1 fills the gaps.
  MEGAMOE_INLINE static uint32_t place(uint32_t code, int j) {
    const uint32_t bits = (code & 0x80) << 8 | (code & 0x7F) << 4;
    return j == 0 ? bits : (bits & 0x80F0) >> 4 | (bits & 0x0700) << 4;
  }
  MEGAMOE_INLINE static uint32_t pair(uint32_t word, int j) {
    return j == 0 ? word & 0x87F087F0 : (word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700);
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{10};
  static constexpr const char* kName = "mxfp8_bf16";
  static constexpr uint32_t kBlockBytes = Exponents::kEnd;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK, row = at.row % kBlockRows;
    const uint8_t* exponents = static_cast<const uint8_t*>(call.scales) + call.index_of(at) * num_runs;
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = 1;
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      const Fp8* codes = call.codes + (call.index_of(at) * num_runs + run) * kGroupK;
      uint8_t* block = call.packed.block<Mxfp8Bf16>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      for (int step = 0; step < kGroupK / kStepK; ++step)
        for (int lane = 0; lane < 4; ++lane) {
          const Fp8* own = codes + step * kStepK + 2 * lane;
          reinterpret_cast<uint32_t*>(block)[word_index(row, run % NibbleBlock::kRuns * 2 + step, lane)] =
              place(own[0], 0) | place(own[8], 1) | (place(own[1], 0) | place(own[9], 1)) << 16;
        }
      // A NaN code would read as 480, so its run gets a scale that is not finite.
      bool has_nan = false;
      for (int i = 0; i < kGroupK; ++i) has_nan |= (codes[i] & 0x7F) == 0x7F;
      block[Exponents::at(row, run % NibbleBlock::kRuns)] = has_nan ? 0xFF : exponents[run];
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Mxfp8Bf16>();
    for (int k = 0; k < kK; ++k) {
      const uint32_t word =
          reinterpret_cast<const uint32_t*>(block)[word_index(at.row_in_block(), k / kStepK, k % 8 / 2)];
      const Bf16 bits = pair(word, k % kStepK / 8) >> k % 2 * 16;
      const float code = kFp8Values[(bits >> 8 & 0x80) | (bits >> 4 & 0x7F)];
      values[k] = bf16_to_float(to_bf16(code * Exponents::scale(block, at.row_in_block(), k / kGroupK)));
    }
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    uint4 rows[2];
    Exponents exponents;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const uint32_t own = block + (slab * kSlabThreads + thread) * sizeof(uint4);
      return {{ptx::load_shared<uint4>(own), ptx::load_shared<uint4>(own + kHalfBytes)},
              Exponents::load(block, slab, thread)};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t words[] = {rows[i % 2].x, rows[i % 2].y, rows[i % 2].z, rows[i % 2].w};
        a[i] = exponents.apply<kShortfall>(pair(words[step], i / 2), step, i % 2);
      }
    }
  };
#endif
};

}  // namespace megamoe
