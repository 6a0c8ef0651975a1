// Staged rows: E4M3 with one scale a row, laid out as the GEMM's shared memory wants them, so
// that a tile's share of a K block is one contiguous copy.
#pragma once

#include "core/shape.h"

namespace megamoe {

constexpr int kChunkBytes = 16;
constexpr int kChunksPerBlock = kBlockK / kChunkBytes;

// Where value k of a K block is stored. Each chunk takes four values from each of the block's four
// groups, which makes the 32 weights that one lane feeds to wgmma a single scale group.
MEGAMOE_INLINE constexpr int permuted_k(int k) { return k % kGroupK / 4 * kChunkBytes + k / kGroupK * 4 + k % 4; }

// The byte offset of a chunk in a tile of 128-byte rows, under the 128-byte swizzle.
MEGAMOE_INLINE constexpr uint32_t swizzled_chunk(uint32_t row, uint32_t chunk) {
  return (chunk ^ row % 8) * kChunkBytes;
}

struct StagedRows {
  Fp8* codes;     // [K / 128][capacity][128]
  float* scales;  // [capacity]
  int capacity;   // a multiple of kRowAlignment

  MEGAMOE_INLINE Fp8* line(int k_block, int row) const {
    return codes + size_t(row) * kBlockK + size_t(uint32_t(k_block)) * uint32_t(capacity) * kBlockK;
  }
  MEGAMOE_INLINE Fp8* chunk(int k_block, int row, int index) const {
    return line(k_block, row) + swizzled_chunk(row, index);
  }
};

}  // namespace megamoe
