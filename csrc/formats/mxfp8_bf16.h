// MXFP8 for BF16 tokens. A code times its scale is exact in BF16, down to 2^-133.
//
// Stored: as mxfp8.h has it, with exponents for each row.
// Packed: a ByteBlock, followed by RunExponents. Row scales are ones.
#pragma once

#include "formats/byte_block.h"
#include "formats/run_exponents.h"

namespace megamoe {

class Mxfp8Bf16 : public FormatDefaults {
  using Exponents = RunExponents<ByteBlock::kBytes>;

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
      const bool has_nan = ByteBlock::pack_run(block, row, run % NibbleBlock::kRuns, codes);
      block[Exponents::at(row, run % NibbleBlock::kRuns)] = has_nan ? 0xFF : exponents[run];
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Mxfp8Bf16>();
    const int row = at.row_in_block();
    for (int k = 0; k < ByteBlock::kK; ++k)
      values[k] = bf16_to_float(to_bf16(ByteBlock::value(block, row, k) * Exponents::scale(block, row, k / kGroupK)));
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    ByteBlock::Words words;
    Exponents exponents;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {ByteBlock::Words::load(block, slab, thread), Exponents::load(block, slab, thread)};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      words.expand(step, a,
                   [&](uint32_t pair, int half) { return exponents.apply<ByteBlock::kShortfall>(pair, step, half); });
    }
  };
#endif
};

}  // namespace megamoe
