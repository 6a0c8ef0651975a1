// BF16 weights stored as [K][N] and read in place, which is how the backward pass sees a projection. Only the grouped
// GEMM takes them. In shared memory a slab has a line for each value of K.
#pragma once

#include "formats/bf16.h"

#ifdef __CUDACC__
#include "ptx/transposed_load.cuh"
#endif

namespace megamoe {

struct TransposedBf16 : FormatDefaults {
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{12};
  static constexpr const char* kName = "transposed_bf16";
  static constexpr uint32_t kBlockBytes = PlainBf16::kBlockBytes;
  static constexpr BlockSource kSource = BlockSource::kInPlace;
  static constexpr bool kPairsBlocks = PlainBf16::kPairsBlocks;
  static constexpr bool kHasLargeBlocks = PlainBf16::kHasLargeBlocks;
  static constexpr bool kIsTransposed = true;
  static constexpr int kValues = kValuesPerLine<Tokens>;

  static float decode(BlockRow at, float* values) {
    const PackedWeights& weights = at.weights;
    const size_t first_k = size_t(at.expert) * weights.k + at.k_block * kValues;
    const Bf16* from = reinterpret_cast<const Bf16*>(weights.blocks) + first_k * weights.num_rows + at.row;
    for (int k = 0; k < kValues; ++k) values[k] = bf16_to_float(from[size_t(k) * weights.num_rows]);
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    uint32_t first;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const int k = thread / 16 % 2 * 8 + thread % 8, chunk = thread / 32 * 2 + thread / 8 % 2;
      return {block + OperandBlock::chunk_at(slab * kValues + k, chunk)};
    }
    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      ptx::load_transposed_matrices(first + step * (kValues / kSteps) * kLineBytes, a);
    }
  };
#endif
};

}  // namespace megamoe
