// MXFP4 for BF16 tokens. Each group keeps a scale of its own, so no span of scales is too wide.
//
// Stored: as mxfp4.h has it.
// Packed: a NibbleBlock, and then RunExponents. Row scales are ones.
#pragma once

#include "formats/run_exponents.h"

namespace megamoe {

class Mxfp4Bf16 : public FormatDefaults {
  static constexpr uint32_t kMakeUp = (127 + Fp4Bits::kShortfall) << 7;
  using Exponents = RunExponents<NibbleBlock::kBytes>;

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{5};
  static constexpr const char* kName = "mxfp4_bf16";
  static constexpr uint32_t kBlockBytes = Exponents::kEnd;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    const uint8_t* exponents = static_cast<const uint8_t*>(call.scales) + call.index_of(at) * num_runs;
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = 1;
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      NibbleBlock::pack_run<Mxfp4Bf16>(call, at, run, [](uint32_t code, int j) { return Fp4Bits::place(code, j); });
      uint8_t* block = call.packed.block<Mxfp4Bf16>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      block[Exponents::at(at.row % kBlockRows, run % NibbleBlock::kRuns)] = exponents[run];
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Mxfp4Bf16>();
    NibbleBlock::decode(block, at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      return Fp4Bits::value(bits, j, kMakeUp) * Exponents::scale(block, at.row_in_block(), run);
    });
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    NibbleBlock::Words words;
    Exponents exponents;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {NibbleBlock::Words::load(block, slab, thread), Exponents::load(block, slab, thread)};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        return exponents.apply<Fp4Bits::kShortfall>(Fp4Bits::pair(word, j), step, half);
      });
    }
  };
#endif
};

}  // namespace megamoe
