// Weights that are read in place, as a tensor of which one box is a block: [slab][half][row][K], slowest first.
// A slab's two halves are 32 gates and their ups, or else 64 rows in a row.
#pragma once

#include <array>

#include "core/weight_layout.h"

namespace megamoe {

// Fastest first, in values.
struct MatrixView {
  static constexpr int kDimensions = 4;
  std::array<uint64_t, kDimensions> sizes;
  std::array<uint64_t, kDimensions - 1> strides;  // of all but K
  std::array<uint32_t, kDimensions> box;

  static MatrixView of(const PackedWeights& weights, int num_experts, uint32_t values_per_line) {
    const uint64_t k = weights.k, half_stride = weights.gated ? weights.num_rows / 2 : kGroupK;
    const uint64_t slabs = first_of(weights, num_experts - 1, 0) + weights.num_rows / kSlabRows;
    return {{k, kGroupK, 2, slabs},
            {k, half_stride * k, rows_per_step(weights) * k},
            {values_per_line, kGroupK, 2, kSlabsPerBlock}};
  }

  // The slowest coordinate of a block. With gated weights, those that would start among the ups go unused.
  MEGAMOE_INLINE static int first_of(const PackedWeights& weights, int expert, int row_block) {
    return expert * (uint32_t(weights.num_rows) / kSlabRows << weights.gated) + row_block * kSlabsPerBlock;
  }

 private:
  static uint64_t rows_per_step(const PackedWeights& weights) { return kSlabRows >> weights.gated; }
};

}  // namespace megamoe
