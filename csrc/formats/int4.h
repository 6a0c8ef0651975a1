// INT4 in its quickest form: a BF16 scale each 32, and a zero point of 8. A weight is their product, rounded to BF16.
//
// Stored: codes [N][K / 2], with the even K in the low nibble, and scales [N][K / 32].
// Packed: a NibbleBlock, and then each row's two scales.
//
// A code's bits are read as a subnormal BF16, so that one fused multiply-add takes off the zero point and scales it.
// To make up for that, a row's scales are raised until the largest has BF16's top exponent. The row scale is the rest.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

class Int4 : public FormatDefaults {
  static constexpr int kShortfall = 133;  // The lowest bit of a BF16 is 2^-133.
  static constexpr int kTopExponent = 254, kMostExponent = kTopExponent + 127 - kShortfall;

  MEGAMOE_INLINE static uint32_t scale_at(int row, int run) {
    return NibbleBlock::kBytes + (NibbleBlock::place_of(row) * NibbleBlock::kRuns + run) * sizeof(Bf16);
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{7};
  static constexpr const char* kName = "int4";
  static constexpr uint32_t kBlockBytes = NibbleBlock::kBytes + kBlockRows * NibbleBlock::kRuns * sizeof(Bf16);
  static constexpr bool kPairsBlocks = true;
  static constexpr int kExtraMemoryShare = 1;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    const Bf16* scales = static_cast<const Bf16*>(call.scales) + call.index_of(at) * num_runs;
    int largest = 1;
    for (int run = team.lane(); run < num_runs; run += Team::kSize) largest = greater(largest, scales[run] >> 7 & 0xFF);
    const int raise = kTopExponent - lesser<int>(team.max(largest), +kMostExponent);
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = exponent_to_scale(127 + kShortfall - raise);
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      NibbleBlock::pack_run<Int4>(call, at, run, [](uint32_t code, int j) { return Int4Bits::place(code, j); });
      uint8_t* block = call.packed.block<Int4>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      *reinterpret_cast<Bf16*>(block + scale_at(at.row % kBlockRows, run % NibbleBlock::kRuns)) =
          to_bf16(ldexpf(bf16_to_float(scales[run]), raise));
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Int4>();
    NibbleBlock::decode(block, at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      const float scale = bf16_to_float(*reinterpret_cast<const Bf16*>(block + scale_at(at.row_in_block(), run)));
      return bf16_to_float(to_bf16((Int4Bits::code(bits, j) - int(Int4Bits::kDefaultZeroPoint)) * 0x1p-133 * scale));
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
      constexpr uint32_t kMinusZeroPoints = (0x8000 | Int4Bits::kDefaultZeroPoint) * 0x10001, kSixteenths = 0x3D803D80;
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        // An odd pair is read where it lies, sixteen times too large, which saves its shift.
        const uint32_t codes = word >> j / 2 * 8 & 0x000F000F << j % 2 * 4, both = half ? scales.y : scales.x;
        return ptx::multiply_add_pairs(codes,
                                       ptx::twice(j % 2 ? ptx::multiply_pairs(both, kSixteenths) : both, step / 2),
                                       ptx::twice(ptx::multiply_pairs(both, kMinusZeroPoints), step / 2));
      });
    }
  };
#endif
};

}  // namespace megamoe
