// INT4 in its quickest form: a BF16 scale each 32, and a zero point of 8. A weight is their product, rounded to BF16.
//
// Stored: codes [N][K / 2], with the even K in the low nibble, and scales [N][K / 32].
// Packed: a NibbleBlock, and then each row's two scales. The row scales are ones.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

class Int4 : public FormatDefaults {
  MEGAMOE_INLINE static uint32_t scale_at(int row, int run) {
    return NibbleBlock::kBytes + (NibbleBlock::place_of(row) * NibbleBlock::kRuns + run) * sizeof(Bf16);
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{7};
  static constexpr const char* kName = "int4";
  static constexpr uint32_t kBlockBytes = NibbleBlock::kBytes + kBlockRows * NibbleBlock::kRuns * sizeof(Bf16);
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    const Bf16* scales = static_cast<const Bf16*>(call.scales) + call.index_of(at) * num_runs;
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = 1;
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      NibbleBlock::pack_run<Int4>(call, at, run, [](uint32_t code, int j) { return Int4Bits::place(code, j); });
      uint8_t* block = call.packed.block<Int4>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      *reinterpret_cast<Bf16*>(block + scale_at(at.row % kBlockRows, run % NibbleBlock::kRuns)) = scales[run];
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Int4>();
    NibbleBlock::decode(block, at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      const float scale = bf16_to_float(*reinterpret_cast<const Bf16*>(block + scale_at(at.row_in_block(), run)));
      return bf16_to_float(to_bf16((Int4Bits::code(bits, j) - int(Int4Bits::kDefaultZeroPoint)) * scale));
    });
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    NibbleBlock::Words words;
    uint2 scales;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {NibbleBlock::Words::load(block, slab, thread),
              ptx::load_shared<uint2>(block + scale_at(0, 0) + NibbleBlock::quad_of(slab, thread) * sizeof(uint2))};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      constexpr uint32_t kOffsets = Int4Bits::kPairOf128 + Int4Bits::kDefaultZeroPoint * 0x10001;
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        return ptx::multiply_pairs(Int4Bits::levels(word, j, kOffsets),
                                   ptx::twice(half ? scales.y : scales.x, step / 2));
      });
    }
  };
#endif
};

}  // namespace megamoe
