// Packed weights, format 1. Users store these bytes: a change needs a new version and a migration.
//
// An expert is [N / 128][K / 128] blocks, and a block is two slabs of 64 rows by 128 K. A last block that N or K only
// half fills is made up with zeros.
//
// An MXFP4 slab is in the order in which a warpgroup reads it: 16 bytes a thread for its upper row, the same for its
// lower row, then one byte a thread with the two rows' exponent offsets.
//
// A block-FP8 block is 128 lines like those of staged rows, and then a line that starts with a float for each 16 rows:
// their scale, as it was given. Its row scales are ones.
#pragma once

#include "core/arithmetic.h"
#include "core/staged_layout.h"

namespace megamoe {

constexpr int kWeightFormatVersion = 1;

enum class Encoding : uint8_t { kMxfp4, kBlockFp8 };

constexpr int kSlabRows = 64;
constexpr int kSlabThreads = 128;
constexpr int kGroupBytes = kGroupK / 2;
constexpr int kSlabHalfBytes = kSlabThreads * kGroupBytes;
constexpr int kSlabOffsetsAt = 2 * kSlabHalfBytes;
constexpr int kSlabBytes = kSlabOffsetsAt + kSlabThreads;
constexpr int kSlabsPerBlock = 2;
constexpr int kBlockRows = kSlabsPerBlock * kSlabRows;
constexpr int kMxfp4BlockBytes = kSlabsPerBlock * kSlabBytes;

struct Fp8Block {
  static constexpr int kRowsPerScale = 16, kScalesAt = kBlockRows * kBlockK, kBytes = kScalesAt + kBlockK;

  MEGAMOE_INLINE static uint32_t chunk_at(uint32_t row, uint32_t chunk) {
    return row * kBlockK + swizzled_chunk(row, chunk);
  }
  MEGAMOE_INLINE static uint32_t scale_at(uint32_t row) { return kScalesAt + row / kRowsPerScale * sizeof(float); }
};

MEGAMOE_INLINE constexpr uint32_t block_bytes(Encoding encoding) {
  return encoding == Encoding::kMxfp4 ? kMxfp4BlockBytes : Fp8Block::kBytes;
}

// FP4 times 2^(offset - 5) is a normal E4M3 value for offsets from 0 to this.
constexpr int kMaxExponentOffset = 11;

// Where one group of one row lies in an MXFP4 slab.
struct SlabPlace {
  int thread;
  int half;  // 0 for a thread's upper row, 1 for the row eight below it

  MEGAMOE_INLINE static SlabPlace of(int row, int group) { return {row / 16 * 32 + row % 8 * 4 + group, row % 16 / 8}; }
  MEGAMOE_INLINE int codes_at() const { return half * kSlabHalfBytes + thread * kGroupBytes; }
  MEGAMOE_INLINE int offsets_at() const { return kSlabOffsetsAt + thread; }
  MEGAMOE_INLINE uint32_t offset_in(uint32_t byte) const { return half ? byte >> 4 : byte & 15; }
};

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
  Encoding encoding = Encoding::kMxfp4;
  Bias bias = {};

  MEGAMOE_INLINE int row_blocks() const { return ceil_div<uint32_t>(num_rows, kBlockRows); }
  MEGAMOE_INLINE int k_blocks() const { return k_blocks_in(k); }

  MEGAMOE_INLINE size_t block_index(int expert, int row_block, int k_block) const {
    return (size_t(expert) * row_blocks() + row_block) * k_blocks() + k_block;
  }
  MEGAMOE_INLINE uint8_t* block(int expert, int row_block, int k_block) const {
    return blocks + block_index(expert, row_block, k_block) * block_bytes(encoding);
  }
  MEGAMOE_INLINE uint8_t* mxfp4_slab(int expert, int row, int k_block) const {
    return block(expert, row / kBlockRows, k_block) + row % kBlockRows / kSlabRows * kSlabBytes;
  }
  MEGAMOE_INLINE float* row_scale(int expert, int row) const { return row_scales + size_t(expert) * num_rows + row; }
  MEGAMOE_INLINE int original_row(int row) const { return gated ? ungated_row(row, num_rows) : row; }
};

// The E4M3 codes of FP4's eight magnitudes at one exponent offset, a byte each.
struct MagnitudeTable {
  uint32_t low, high;

  MEGAMOE_INLINE static MagnitudeTable at(uint32_t offset) {
    return {0x14100800 + offset * 0x08080800, 0x24201C18 + offset * 0x08080808};
  }
};

// A packed word holds eight values. Nibble i has value i's magnitude; the signs are placed so that
// one shift brings those of values 0 to 3, and none those of 4 to 7, to the top bits of the bytes.
MEGAMOE_INLINE constexpr int sign_bit(int value) { return value % 4 * 8 + value / 4 * 4 + 3; }
constexpr uint32_t kMagnitudeBits = 0x77777777;

// The scale of a row whose largest group has this exponent and so gets kMaxExponentOffset.
MEGAMOE_INLINE float weight_row_scale(int largest_exponent) {
  return exponent_to_scale(largest_exponent) * (1.0f / (1 << (kMaxExponentOffset - 5)));
}

}  // namespace megamoe
