// A block that is 128 lines like those of staged rows, which is how the tensor cores read an operand.
#pragma once

#include "formats/concepts.h"
#include "formats/fp8_tokens.h"

#ifdef __CUDACC__
#include "ptx/copy.cuh"
#endif

namespace megamoe {

struct OperandBlock {
  static constexpr uint32_t kBytes = kBlockRows * kLineBytes;

  MEGAMOE_INLINE static uint32_t chunk_at(uint32_t row, uint32_t chunk) {
    return row * kLineBytes + swizzled_chunk(row, chunk);
  }
  // Of E4M3 code number k of a row.
  MEGAMOE_INLINE static uint32_t fp8_at(uint32_t row, int k) {
    const int position = Fp8Tokens::position(k);
    return chunk_at(row, position / kChunkBytes) + position % kChunkBytes;
  }

  // Packs a row of stored E4M3 codes as they are.
  template <class Format, class Team>
  MEGAMOE_INLINE static void pack_fp8(const Team& team, const PackCall& call, PackedRow at) {
    const uint8_t* codes = call.codes + call.index_of(at) * call.packed.k;
    for (int k = 4 * team.lane(); k < call.packed.k; k += 4 * Team::kSize) {
      uint8_t* block = call.packed.block<Format>(at.expert, at.row / kBlockRows, k / kBlockK);
      *reinterpret_cast<uint32_t*>(block + fp8_at(at.row % kBlockRows, k % kBlockK)) =
          *reinterpret_cast<const uint32_t*>(codes + k);
    }
  }

  static void decode_fp8(const uint8_t* block, int row, float* values) {
    for (int at = 0; at < kLineBytes; ++at)
      values[at] = kFp8Values[block[chunk_at(row, at / kChunkBytes) + at % kChunkBytes]];
  }

#ifdef __CUDACC__
  MEGAMOE_DEVICE static uint32_t warp_row(int slab, int thread) { return slab * kSlabRows + thread / 32 * 16; }

  // It reads a step only when that is wanted, which spares registers. The block must be aligned to a line.
  struct Fragment {
    uint32_t first;

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      return {block + chunk_at(warp_row(slab, thread) + thread % 16, thread / 16 % 2)};
    }
    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const { ptx::load_matrices(first ^ step * kStepBytes, a); }
  };
#endif
};

}  // namespace megamoe
