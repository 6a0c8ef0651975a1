// MXFP4 for BF16 tokens. Each group keeps a scale of its own, so no span of scales is too wide.
//
// Stored: as mxfp4.h has it.
// Packed: a NibbleBlock, and then for each quad its upper row's two exponents and its lower row's. Row scales are ones.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

class Mxfp4Bf16 : public FormatDefaults {
  static constexpr uint32_t kLeastScale = 0x0040;  // 2^-127, which is subnormal
  static constexpr uint32_t kMakeUp = (127 + Fp4Bits::kShortfall) << 7;

  MEGAMOE_INLINE static uint32_t exponent_at(int row, int run) {
    return NibbleBlock::kBytes + NibbleBlock::place_of(row) * NibbleBlock::kRuns + run;
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{5};
  static constexpr const char* kName = "mxfp4_bf16";
  static constexpr uint32_t kBlockBytes = NibbleBlock::kBytes + kBlockRows * NibbleBlock::kRuns;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    const uint8_t* exponents = static_cast<const uint8_t*>(call.scales) + call.index_of(at) * num_runs;
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = 1;
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      NibbleBlock::pack_run<Mxfp4Bf16>(call, at, run, [](uint32_t code, int j) { return Fp4Bits::place(code, j); });
      uint8_t* block = call.packed.block<Mxfp4Bf16>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      block[exponent_at(at.row % kBlockRows, run % NibbleBlock::kRuns)] = exponents[run];
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Mxfp4Bf16>();
    NibbleBlock::decode(block, at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      const Bf16 scale = greater<uint32_t>(block[exponent_at(at.row_in_block(), run)] << 7, kLeastScale);
      return Fp4Bits::value(bits, j, kMakeUp) * bf16_to_float(scale);
    });
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    NibbleBlock::Words words;
    uint32_t exponents;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const uint32_t own = exponent_at(0, 0) + NibbleBlock::quad_of(slab, thread) * sizeof(uint32_t);
      return {NibbleBlock::Words::load(block, slab, thread), ptx::load_shared<uint32_t>(block + own)};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        const uint32_t both =
            __vmaxu2((step / 2 ? exponents >> 1 : exponents << 7) & 0x7F807F80, kLeastScale * 0x10001);
        return ptx::multiply_pairs(ptx::multiply_pairs(Fp4Bits::pair(word, j), kMakeUp * 0x10001),
                                   ptx::twice(both, half));
      });
    }
  };
#endif
};

}  // namespace megamoe
