// What packed weights of every encoding share. Users store these bytes: a change needs a new version and a migration.
//
// An expert is [N / 128][K / 128] blocks, and a block is two slabs of 64 rows by 128 K. A last block that N or K only
// half fills is made up with zeros. The bytes within a block are its encoding's own: see formats/.
#pragma once

#include "core/arithmetic.h"
#include "core/staged_layout.h"

namespace megamoe {

constexpr int kWeightFormatVersion = 1;

// A row of formats/table.h.
enum class Encoding : uint8_t {};

constexpr int kSlabRows = 64;
constexpr int kSlabThreads = 128;
constexpr int kSlabsPerBlock = 2;
constexpr int kBlockRows = kSlabsPerBlock * kSlabRows;

// [experts][N], in the original order of N. It is no part of the packed format.
struct Bias {
  const void* values = nullptr;
  bool is_bf16 = false;  // or FP32

  MEGAMOE_INLINE uint32_t value_bytes() const { return is_bf16 ? sizeof(Bf16) : sizeof(float); }
  MEGAMOE_INLINE float at(size_t index) const {
    if (!values) return kNoBias;
    return is_bf16 ? bf16_to_float(static_cast<const Bf16*>(values)[index]) : static_cast<const float*>(values)[index];
  }
};

// Where a packed row of a gated projection came from.
MEGAMOE_INLINE uint32_t ungated_row(uint32_t row, uint32_t num_rows) {
  return row / kGroupK % 2 * (num_rows / 2) + row / kSlabRows * kGroupK + row % kGroupK;
}

struct PackedWeights {
  uint8_t* blocks;
  float* row_scales;  // [experts][num_rows], in packed order
  int num_rows;
  int k;
  // Gate and up rows alternate in runs of 32, so that a slab yields one group of activations.
  bool gated;
  Encoding encoding = {};
  Bias bias = {};

  MEGAMOE_INLINE int row_blocks() const { return ceil_div<uint32_t>(num_rows, kBlockRows); }
  MEGAMOE_INLINE int k_blocks() const { return k_blocks_in(k); }

  MEGAMOE_INLINE size_t block_index(int expert, int row_block, int k_block) const {
    return (size_t(expert) * row_blocks() + row_block) * k_blocks() + k_block;
  }
  template <class Format>
  MEGAMOE_INLINE uint8_t* block(int expert, int row_block, int k_block) const {
    return blocks + block_index(expert, row_block, k_block) * Format::kBlockBytes;
  }
  MEGAMOE_INLINE float* row_scale(int expert, int row) const { return row_scales + size_t(expert) * num_rows + row; }
  MEGAMOE_INLINE int original_row(int row) const { return gated ? ungated_row(row, num_rows) : row; }
};

}  // namespace megamoe
