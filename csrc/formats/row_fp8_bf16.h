// FP8 by row for BF16 tokens. A code is exact in BF16.
//
// Stored: as row_fp8.h has it.
// Packed: a ByteBlock. The row scales are those that were given, or NaN for a row that has a NaN code.
#pragma once

#include "formats/byte_block.h"

namespace megamoe {

struct RowFp8Bf16 : FormatDefaults {
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{11};
  static constexpr const char* kName = "row_fp8_bf16";
  static constexpr uint32_t kBlockBytes = ByteBlock::kBytes;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    float* scale = call.packed.row_scale(at.expert, at.row);
    if (team.lane() == 0) *scale = call.factor(at);
    team.sync();
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      const Fp8* codes = call.codes + (call.index_of(at) * num_runs + run) * kGroupK;
      uint8_t* block = call.packed.block<RowFp8Bf16>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      if (ByteBlock::pack_run(block, at.row % kBlockRows, run % NibbleBlock::kRuns, codes)) *scale = NAN;
    }
  }

  static float decode(BlockRow at, float* values) {
    for (int k = 0; k < ByteBlock::kK; ++k) values[k] = ByteBlock::value(at.block<RowFp8Bf16>(), at.row_in_block(), k);
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    ByteBlock::Words words;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {ByteBlock::Words::load(block, slab, thread)};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      constexpr uint32_t kFactors = ((127 + ByteBlock::kShortfall) << 7) * 0x10001;
      words.expand(step, a, [](uint32_t pair, int) { return ptx::multiply_pairs(pair, kFactors); });
    }
  };
#endif
};

}  // namespace megamoe
