// A thread's share of one K block of packed weights, as the E4M3 A operands of four steps of 32.
#pragma once

#include "gemm/block.cuh"
#include "ptx/convert.cuh"
#include "ptx/copy.cuh"

namespace megamoe::gemm {

constexpr int kSteps = 4, kStepK = kBlockK / kSteps;

// A scale group of each of two rows.
struct Mxfp4Fragment {
  uint4 words[2];
  MagnitudeTable tables[2];

  MEGAMOE_DEVICE static Mxfp4Fragment load(uint32_t slab, int thread) {
    Mxfp4Fragment fragment;
    const uint32_t offsets = ptx::load_shared<uint8_t>(slab + SlabPlace{thread}.offsets_at());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SlabPlace place{thread, half};
      fragment.words[half] = ptx::load_shared<uint4>(slab + place.codes_at());
      fragment.tables[half] = MagnitudeTable::at(place.offset_in(offsets));
    }
    return fragment;
  }

  MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
    static_assert(sign_bit(0) == 3 && sign_bit(4) == 7);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t steps[] = {words[half].x, words[half].y, words[half].z, words[half].w};
      const uint32_t word = steps[step], magnitudes = word & kMagnitudeBits;
      const MagnitudeTable& table = tables[half];
      a[half] = ptx::prmt(table.low, table.high, magnitudes) | (word << 4 & 0x80808080);
      a[2 + half] = ptx::prmt(table.low, table.high, magnitudes >> 16) | (word & 0x80808080);
    }
  }
};

struct BlockFp8Fragment {
  uint32_t steps[kSteps][4];

  MEGAMOE_DEVICE static BlockFp8Fragment load(uint32_t block, MathThread self) {
    static_assert(Fp8Block::kBytes % kBlockK == 0, "a step changes an address by an exclusive or");
    const uint32_t first = block + Fp8Block::chunk_at(warp_row(self) + self.thread % 16, self.thread / 16 % 2);
    BlockFp8Fragment fragment;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) ptx::load_matrices(first ^ step * kStepK, fragment.steps[step]);
    return fragment;
  }

  MEGAMOE_DEVICE static float load_scale(uint32_t block, MathThread self) {
    static_assert(Fp8Block::kRowsPerScale == 16, "a warp's rows share a scale");
    return ptx::load_shared<float>(block + Fp8Block::scale_at(warp_row(self)));
  }

 private:
  MEGAMOE_DEVICE static uint32_t warp_row(MathThread self) {
    return self.group * kSlabRows + self.thread / kWarpThreads * 16;
  }
};

// Sums that need no carry. A pair is two neighbouring tokens of one weight row.
template <int kWidth>
struct Accumulator {
  float values[kWidth / 2] = {};

  MEGAMOE_DEVICE float2 total(int pair) const { return {values[2 * pair], values[2 * pair + 1]}; }
};

}  // namespace megamoe::gemm
