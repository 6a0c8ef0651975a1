// Block FP8: E4M3 codes with an FP32 scale for each 128 x 128.
//
// Stored: codes [N][K], and scales [N / 128][K / 128], rounded up.
// Packed: an OperandBlock, and then a line that starts with a float for each 16 rows: their scale, as it was given.
// The row scales are ones.
#pragma once

#include "formats/operand_block.h"

namespace megamoe {

class BlockFp8 : public FormatDefaults {
  static constexpr int kRowsPerScale = 16;

  MEGAMOE_INLINE static uint32_t scale_at(uint32_t row) {
    return OperandBlock::kBytes + row / kRowsPerScale * sizeof(float);
  }

 public:
  using Tokens = Fp8Tokens;
  static constexpr Encoding kId{1};
  static constexpr const char* kName = "block_fp8";
  static constexpr uint32_t kBlockBytes = OperandBlock::kBytes + kLineBytes;
  static constexpr Scaling kScaling = Scaling::kEachBlock;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const PackedWeights& packed = call.packed;
    const int row = at.row % kBlockRows, k_blocks = k_blocks_in(packed.k);
    const size_t scale_row = size_t(at.expert) * ceil_div(call.num_rows, kBlockRows) + at.source_row / kBlockRows;
    const float* scales = static_cast<const float*>(call.scales) + scale_row * k_blocks;

    if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = 1;
    OperandBlock::pack_fp8<BlockFp8>(team, call, at);
    for (int b = team.lane(); b < k_blocks && row % kRowsPerScale == 0; b += Team::kSize)
      *reinterpret_cast<float*>(packed.block<BlockFp8>(at.expert, at.row / kBlockRows, b) + scale_at(row)) = scales[b];
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* block = at.block<BlockFp8>();
    OperandBlock::decode_fp8(block, at.row_in_block(), values);
    return *reinterpret_cast<const float*>(block + scale_at(at.row_in_block()));
  }

#ifdef __CUDACC__
  struct Fragment {
    uint32_t steps[kSteps][4];

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const auto codes = OperandBlock::Fragment::load(block, slab, thread);
      Fragment fragment;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) codes.expand(step, fragment.steps[step]);
      return fragment;
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = steps[step][i];
    }

    MEGAMOE_DEVICE static float load_scale(uint32_t block, int slab, int thread) {
      static_assert(kRowsPerScale == 16, "a warp's rows share a scale");
      return ptx::load_shared<float>(block + scale_at(OperandBlock::warp_row(slab, thread)));
    }
  };
#endif
};

}  // namespace megamoe
