// NVFP4: E2M1 codes with an E4M3 scale each 16, and an FP32 factor. A code times its scale is exact in BF16.
//
// Stored: codes [N][K / 2], with the even K in the low nibble, scales [N][K / 16], and the factors.
// Packed: a NibbleBlock, and then each row's four scales, in the order 0, 2, 1, 3. They are unsigned E5M3, so that none
// is subnormal. A sign moves to the codes, and a zero clears them. The row scales are the factors times kHeadroom.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

class Nvfp4 : public FormatDefaults {
  static constexpr int kScaleK = 16, kScalesPerRow = NibbleBlock::kK / kScaleK;
  // Scales are held smaller by this power of two, so that they stay finite when they make up the codes' shortfall.
  static constexpr int kHeadroom = 8;
  static constexpr uint32_t kExponentFill = 0x70007000;  // the bits of a BF16's exponent above those of an E5M3

  MEGAMOE_INLINE static uint32_t scale_at(int row, int run, int step) {
    return NibbleBlock::kBytes + NibbleBlock::place_of(row) * kScalesPerRow + 2 * step + run;
  }
  // The scales of a run's two steps.
  MEGAMOE_INLINE static uint32_t scale_pair(uint32_t bytes, int run) {
    const uint32_t moved = run ? bytes >> 4 : bytes << 4;
#ifdef __CUDA_ARCH__
    return ptx::mask_and_set(moved, 0x0FF00FF0, kExponentFill);
#else
    return (moved & 0x0FF00FF0) | kExponentFill;
#endif
  }
  MEGAMOE_INLINE static uint8_t to_e5m3(Fp8 scale) {
    int exponent = scale >> 3 & 15, digits = (scale & 7) | (exponent ? 8 : 0);
    if (digits == 0) return 0;
    if ((scale & 0x7F) == 0x7F) return 0xFF;  // NaN stays NaN.
    for (exponent = greater(exponent, 1); digits < 8; digits *= 2) --exponent;
    return (exponent - 7 - kHeadroom + Fp4Bits::kShortfall + 127 - (kExponentFill >> 23)) << 3 | (digits & 7);
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{9};
  static constexpr const char* kName = "nvfp4";
  static constexpr uint32_t kBlockBytes = NibbleBlock::kBytes + kBlockRows * kScalesPerRow;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const int num_runs = call.packed.k / kGroupK;
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = call.factor(at) * (1 << kHeadroom);
    for (int run = team.lane(); run < num_runs; run += Team::kSize) {
      const Fp8* scales = static_cast<const Fp8*>(call.scales) + (call.index_of(at) * num_runs + run) * 2;
      NibbleBlock::pack_run<Nvfp4>(call, at, run, [&](uint32_t code, int j) {
        return scales[j / 2] & 0x7F ? Fp4Bits::place(code ^ scales[j / 2] >> 7 << 3, j) : 0;
      });
      uint8_t* block = call.packed.block<Nvfp4>(at.expert, at.row / kBlockRows, run / NibbleBlock::kRuns);
      for (int step = 0; step < 2; ++step)
        block[scale_at(at.row % kBlockRows, run % NibbleBlock::kRuns, step)] = to_e5m3(scales[step]);
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<Nvfp4>();
    const uint32_t scales = *reinterpret_cast<const uint32_t*>(block + scale_at(at.row_in_block(), 0, 0));
    NibbleBlock::decode(block, at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      return Fp4Bits::value(bits, j, scale_pair(scales, run) >> j / 2 * 16);
    });
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    NibbleBlock::Words words;
    uint2 scales;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {NibbleBlock::Words::load(block, slab, thread),
              ptx::load_shared<uint2>(block + scale_at(0, 0, 0) + NibbleBlock::quad_of(slab, thread) * sizeof(uint2))};
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        const uint32_t both = scale_pair(half ? scales.y : scales.x, step / 2);
        return ptx::multiply_pairs(Fp4Bits::pair(word, j), ptx::twice(both, step % 2));
      });
    }
  };
#endif
};

}  // namespace megamoe
