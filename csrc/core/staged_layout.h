// Staged rows: tokens laid out as the GEMM's shared memory wants them, so that
// a tile's share of a K block is one contiguous copy. A K block is as many values as fill one line of a row.
#pragma once

#include "core/shape.h"

namespace megamoe {

constexpr int kLineBytes = 128;
constexpr int kChunkBytes = 16;
constexpr int kChunksPerBlock = kLineBytes / kChunkBytes;

constexpr uint32_t kStageAlignment = 1024;  // of a tile in shared memory: the period of the swizzle

// A row of formats/table.h.
enum class TokenId : uint8_t {};

template <class Tokens>
constexpr int kValuesPerLine = kLineBytes / sizeof(typename Tokens::Code);

template <class Tokens>
MEGAMOE_INLINE constexpr int lines_in(int k) {
  return ceil_div<uint32_t>(k, kValuesPerLine<Tokens>);
}

template <class Tokens>
MEGAMOE_INLINE constexpr int staged_bytes(int k) {
  return lines_in<Tokens>(k) * kLineBytes;
}

// The byte offset of a chunk in a tile of 128-byte rows, under the 128-byte swizzle.
MEGAMOE_INLINE constexpr uint32_t swizzled_chunk(uint32_t row, uint32_t chunk) {
  return (chunk ^ row % 8) * kChunkBytes;
}

struct StagedRows {
  uint8_t* codes;  // [K block][capacity][line]
  float* scales;   // [capacity], for a token type that has them
  int capacity;    // a multiple of kRowAlignment

  MEGAMOE_INLINE uint8_t* line(int k_block, int row) const {
    return codes + size_t(row) * kLineBytes + size_t(uint32_t(k_block)) * uint32_t(capacity) * kLineBytes;
  }
  MEGAMOE_INLINE uint8_t* chunk(int k_block, int row, int index) const {
    return line(k_block, row) + swizzled_chunk(row, index);
  }
};

}  // namespace megamoe
