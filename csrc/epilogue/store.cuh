// The epilogue that stores outputs as they are: in local rows, or straight in a peer's result slots.
#pragma once

#include "epilogue/output_stage.cuh"

namespace megamoe::epilogue {

// Stores each token's outputs in row_of(token). Eight lanes share a line, so each works out one row in eight.
template <class RowOf>
MEGAMOE_DEVICE void store_rows(const OutputSlab& slab, const PackedWeights& weights, RowOf row_of) {
  constexpr int kLineChunks = OutputSlab::kLineChunks, kChunkValues = OutputSlab::kChunkValues;
  constexpr int kStride = kWarpgroupThreads / kLineChunks;
  static_assert(kStride % kRowAlignment == 0, "a thread's tokens share a swizzle");
  const int num_stored =
      slab.first_weight_row < weights.num_rows ? slab.num_tokens : 0;  // The last slab may be padding.
  const int index = slab.thread % kLineChunks,
            column = weights.original_row(slab.first_weight_row + index * kChunkValues);
#pragma unroll 1
  for (int done = 0; done < greater(num_stored, 1); done += kLineChunks * kStride) {
    const int first = done + slab.thread / kLineChunks;
    const auto own_row = reinterpret_cast<uint64_t>(row_of(first + index * kStride));
    const uint32_t from = slab.lines + slab.chunk_at(first, index);
    uint4 values[kLineChunks] = {};
#pragma unroll
    for (int i = 0; i < kLineChunks; ++i)
      if (i * kStride < num_stored - first) values[i] = ptx::load_shared<uint4>(from + i * kStride * kLineBytes);
#pragma unroll
    for (int i = 0; i < kLineChunks; ++i) {
      auto* row = reinterpret_cast<Bf16*>(__shfl_sync(kWholeWarp, own_row, i, kLineChunks));
      ptx::store_global_if(i * kStride < num_stored - first, row + column, values[i]);
    }
  }
}

}  // namespace megamoe::epilogue
