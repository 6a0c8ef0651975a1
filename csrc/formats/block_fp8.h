// Block FP8: E4M3 codes with an FP32 scale for each 128 x 128.
//
// Stored: codes [N][K], and scales [N / 128][K / 128], rounded up.
// Packed: a block is 128 lines like those of staged rows, and then a line that starts with a float for each 16 rows:
// their scale, as it was given. The row scales are ones.
#pragma once

#include "formats/concepts.h"
#include "formats/fp8_tokens.h"

#ifdef __CUDACC__
#include "ptx/copy.cuh"
#endif

namespace megamoe {

class BlockFp8 {
  static constexpr int kRowsPerScale = 16, kScalesAt = kBlockRows * kBlockK;

  MEGAMOE_INLINE static uint32_t chunk_at(uint32_t row, uint32_t chunk) {
    return row * kBlockK + swizzled_chunk(row, chunk);
  }
  MEGAMOE_INLINE static uint32_t scale_at(uint32_t row) { return kScalesAt + row / kRowsPerScale * sizeof(float); }

 public:
  using Tokens = Fp8Tokens;
  static constexpr Encoding kId{1};
  static constexpr const char* kName = "block_fp8";
  static constexpr uint32_t kBlockBytes = kScalesAt + kBlockK;
  static constexpr bool kScalesEachKBlock = true, kHasOperandLayout = true;
  static constexpr bool kPairsBlocks = false;  // It is bound by HBM at those widths, paired or not.

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const PackedWeights& packed = call.packed;
    const int row = at.row % kBlockRows;
    const uint8_t* codes = call.codes + (size_t(at.expert) * call.num_rows + at.source_row) * packed.k;
    const size_t scale_row = size_t(at.expert) * ceil_div(call.num_rows, kBlockRows) + at.source_row / kBlockRows;
    const float* scales = static_cast<const float*>(call.scales) + scale_row * packed.k_blocks();

    if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = 1;
    for (int k = 4 * team.lane(); k < packed.k; k += 4 * Team::kSize) {
      uint8_t* block = packed.block<BlockFp8>(at.expert, at.row / kBlockRows, k / kBlockK);
      const int position = Tokens::position(k % kBlockK);
      *reinterpret_cast<uint32_t*>(block + chunk_at(row, position / kChunkBytes) + position % kChunkBytes) =
          *reinterpret_cast<const uint32_t*>(codes + k);
      if (k % kBlockK == 0 && row % kRowsPerScale == 0)
        *reinterpret_cast<float*>(block + scale_at(row)) = scales[k / kBlockK];
    }
  }

  static float decode(const uint8_t* block, int row, Fp8* codes) {
    for (int chunk = 0; chunk < kChunksPerBlock; ++chunk)
      memcpy(codes + chunk * kChunkBytes, block + chunk_at(row, chunk), kChunkBytes);
    float scale;
    memcpy(&scale, block + scale_at(row), sizeof(scale));
    return scale;
  }

#ifdef __CUDACC__
  struct Fragment {
    uint32_t steps[kSteps][4];

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      static_assert(kBlockBytes % kBlockK == 0, "a step changes an address by an exclusive or");
      const uint32_t first = block + chunk_at(warp_row(slab, thread) + thread % 16, thread / 16 % 2);
      Fragment fragment;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) ptx::load_matrices(first ^ step * kStepK, fragment.steps[step]);
      return fragment;
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = steps[step][i];
    }

    MEGAMOE_DEVICE static float load_scale(uint32_t block, int slab, int thread) {
      static_assert(kRowsPerScale == 16, "a warp's rows share a scale");
      return ptx::load_shared<float>(block + scale_at(warp_row(slab, thread)));
    }

   private:
    MEGAMOE_DEVICE static uint32_t warp_row(int slab, int thread) { return slab * kSlabRows + thread / 32 * 16; }
  };
#endif
};

}  // namespace megamoe
