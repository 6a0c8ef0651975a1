// Weights that are read in place, as a tensor of which one box is a block: [slab][half][row][K], slowest first.
// A slab's two halves are 32 gates and their ups, or else 64 rows in a row. Of transposed weights it is
// [slab][1][K][row].
#pragma once

#include <array>

#include "core/weight_layout.h"

namespace megamoe {

// Fastest first, in values.
struct MatrixView {
  static constexpr int kDimensions = 4;
  std::array<uint64_t, kDimensions> sizes;
  std::array<uint64_t, kDimensions - 1> strides;  // of all but the first
  std::array<uint32_t, kDimensions> box;

  static MatrixView of(const PackedWeights& weights, bool is_transposed, int num_experts, uint32_t values_per_line) {
    const uint64_t k = weights.k, n = weights.num_rows, half_stride = weights.gated ? n / 2 : kGroupK;
    const uint64_t slabs = first_of(weights, is_transposed, num_experts - 1, 0) + n / kSlabRows;
    if (is_transposed)
      return {{kSlabRows, k, 1, slabs}, {n, kSlabRows, kSlabRows}, {kSlabRows, values_per_line, 1, kSlabsPerBlock}};
    return {{k, kGroupK, 2, slabs},
            {k, half_stride * k, rows_per_step(weights) * k},
            {values_per_line, kGroupK, 2, kSlabsPerBlock}};
  }

  // The slowest coordinate of a block. Those that would start among the ups, or past a transposed row, go unused.
  MEGAMOE_INLINE static int first_of(const PackedWeights& weights, bool is_transposed, int expert, int row_block) {
    const uint32_t slabs = uint32_t(weights.num_rows) / kSlabRows;
    return expert * (is_transposed ? slabs * weights.k : slabs << weights.gated) + row_block * kSlabsPerBlock;
  }

 private:
  static uint64_t rows_per_step(const PackedWeights& weights) { return kSlabRows >> weights.gated; }
};

}  // namespace megamoe
