// Staged rows: tokens laid out as the GEMM's shared memory wants them, so that
// a tile's share of a K block is one contiguous copy.
#pragma once

#include "core/shape.h"

namespace megamoe {

constexpr int kChunkBytes = 16;
constexpr int kChunksPerBlock = kBlockK / kChunkBytes;

constexpr uint32_t kStageAlignment = 1024;  // of a tile in shared memory: the period of the swizzle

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
