// What packed weights of every encoding share. Users store these bytes: a change needs a new version and a migration.
//
// An expert is [N / 128][K blocks] blocks, and a block is two slabs of 64 rows by one K block. A last block that N or K
// only half fills is made up with zeros. The bytes within a block are its encoding's own: see formats/.
#pragma once

#include "core/arithmetic.h"
#include "core/staged_layout.h"
#include "core/weight_groups.h"

namespace megamoe {

constexpr int kWeightFormatVersion = 1;

// A row of formats/table.h.
enum class Encoding : uint8_t {};

// Where a block comes from.
enum class BlockSource : uint8_t {
  kPacked,
  kPackedWithGroups,  // see core/weight_groups.h
  kInPlace,           // a row-major matrix in the original order of N, with no row scales
};

// What the GPU needs to copy blocks from a matrix in place. Its back end fills this in.
struct alignas(64) TensorMap {
  std::byte opaque[128];
};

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
  WeightGroups groups = {};

  MEGAMOE_INLINE int row_blocks() const { return ceil_div<uint32_t>(num_rows, kBlockRows); }

  // The blocks of 128 rows, and then any groups' records, take `pitch` bytes.
  MEGAMOE_INLINE uint8_t* first_block(int expert, int row_block, uint32_t pitch) const {
    return blocks + (size_t(expert) * row_blocks() + row_block) * pitch;
  }
  template <class Format>
  MEGAMOE_INLINE uint8_t* block(int expert, int row_block, int k_block) const {
    const uint32_t pitch = lines_in<typename Format::Tokens>(k) * Format::kBlockBytes + groups.bytes();
    return first_block(expert, row_block, pitch) + k_block * Format::kBlockBytes;
  }
  template <class Format>
  MEGAMOE_INLINE uint8_t* group_record(int expert, int row_block, int group) const {
    return block<Format>(expert, row_block, lines_in<typename Format::Tokens>(k)) + group * groups.record_bytes;
  }
  MEGAMOE_INLINE float* row_scale(int expert, int row) const { return row_scales + size_t(expert) * num_rows + row; }
  MEGAMOE_INLINE int original_row(int row) const { return gated ? ungated_row(row, num_rows) : row; }
};

}  // namespace megamoe
