// The two epilogues. They read a slab's BF16 outputs from shared memory, and so do not depend on the tile's width.
#pragma once

#include "device/quantize.cuh"
#include "gemm/pipeline.cuh"

namespace megamoe::gemm {

// A line of 64 outputs for each token. With no tokens, an epilogue runs through its code once and stores nothing.
struct OutputSlab {
  static constexpr int kChunkValues = kChunkBytes / sizeof(Bf16);
  static constexpr int kLineChunks = OutputStage::kLineBytes / kChunkBytes;

  uint32_t lines;
  uint32_t tags;
  int first_weight_row;  // in packed order
  int num_tokens;
  int thread;

  MEGAMOE_DEVICE static uint32_t chunk_at(int token, int chunk) {
    return token * OutputStage::kLineBytes + swizzled_chunk(token, chunk);
  }
  MEGAMOE_DEVICE uint4 chunk(int token, int index) const {
    return ptx::load_shared<uint4>(lines + chunk_at(token, index));
  }
  template <class Tag>
  MEGAMOE_DEVICE Tag tag(int token) const {
    return token < num_tokens ? ptx::load_shared<Tag>(tags + token * sizeof(Tag)) : Tag{};
  }

  // Stores each token's outputs in row_of(token). Eight lanes share a line, so each works out one row in eight.
  template <class RowOf>
  MEGAMOE_DEVICE void store(const PackedWeights& weights, RowOf row_of) const {
    constexpr int kStride = kWarpgroupThreads / kLineChunks;
    static_assert(kStride % kRowAlignment == 0, "a thread's tokens share a swizzle");
    const int num_stored = first_weight_row < weights.num_rows ? num_tokens : 0;  // The last slab may be padding.
    const int index = thread % kLineChunks, column = weights.original_row(first_weight_row + index * kChunkValues);
#pragma unroll 1
    for (int done = 0; done < greater(num_stored, 1); done += kLineChunks * kStride) {
      const int first = done + thread / kLineChunks;
      const auto own_row = reinterpret_cast<uint64_t>(row_of(first + index * kStride));
      const uint32_t from = lines + chunk_at(first, index);
      uint4 values[kLineChunks] = {};
#pragma unroll
      for (int i = 0; i < kLineChunks; ++i)
        if (i * kStride < num_stored - first)
          values[i] = ptx::load_shared<uint4>(from + i * kStride * OutputStage::kLineBytes);
#pragma unroll
      for (int i = 0; i < kLineChunks; ++i) {
        auto* row = reinterpret_cast<Bf16*>(__shfl_sync(kWholeWarp, own_row, i, kLineChunks));
        ptx::store_global_if(i * kStride < num_stored - first, row + column, values[i]);
      }
    }
  }

  // For gated weights: calls store(token, half, piece, exists) with both halves of each token's group.
  template <class Function, class Store>
  MEGAMOE_DEVICE void activate_groups(Function function, Store store) const {
    const int half = thread % 2;
    // Whole warps take part, because quantizing shuffles.
#pragma unroll 1
    for (int first = WarpTeam().first(thread / kWarpThreads) * 16; first < greater(num_tokens, 1);
         first += kWarpgroupThreads / 2) {
      const int wanted = first + thread % kWarpThreads / 2, token = wanted < num_tokens ? wanted : 0;
      const Bf16Piece gate{{chunk(token, 2 * half), chunk(token, 2 * half + 1)}};
      const Bf16Piece up{{chunk(token, 4 + 2 * half), chunk(token, 5 + 2 * half)}};
      store(wanted, half, activate(function, gate, up, tag<float>(token)), wanted < num_tokens);
    }
  }
};

}  // namespace megamoe::gemm
