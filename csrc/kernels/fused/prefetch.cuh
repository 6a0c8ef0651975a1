// The reporter's warp, until the first task is posted: see core/weight_prefetch.h.
#pragma once

#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

constexpr uint32_t kNoExpert = UINT32_MAX;

// One of the lowest local experts that this rank's first slots name, since the GEMM starts with those.
template <class Build>
MEGAMOE_DEVICE uint32_t expert_to_prefetch(const Block<Build>& block) {
  const Routing& routing = block.call.inputs.routing;
  const Shape& shape = block.rank.shape;
  const int slot = lesser(WarpTeam().lane(), routing.num_tokens * shape.topk - 1);
  uint32_t expert = uint32_t(routing.id(slot)) - block.rank.index * shape.local_experts;
  uint32_t chosen = kNoExpert;
#pragma unroll 1
  for (uint32_t turn = 0; turn <= blockIdx.x % WeightPrefetch::kExperts; ++turn) {
    const uint32_t lowest = __reduce_min_sync(kWholeWarp, expert);
    if (lowest < uint32_t(shape.local_experts)) chosen = lowest;
    if (expert == lowest) expert = kNoExpert;
  }
  return chosen;
}

// The kernel before may still be running when this starts, and has ended when it returns.
template <class Build>
MEGAMOE_DEVICE void prefetch_weights(const Block<Build>& block) {
  constexpr uint32_t kCyclesPerChunk = WeightPrefetch::kChunkBytes / gemm::kHbmBytesPerCycle;
  const WeightPrefetch& prefetch = block.call.prefetch;
  uint32_t expert = blockIdx.x % WeightPrefetch::kExperts;
  if (prefetch.early_chunks == 0) {
    ptx::await_last_kernel();
    expert = prefetch.num_chunks > 0 ? expert_to_prefetch(block) : kNoExpert;
  }
  if (expert != kNoExpert && WarpTeam().lane() == 0 && ptx::elect_lane_zero()) {
    const uint8_t* chunk = prefetch.first_chunk(expert, blockIdx.x);
#pragma unroll 1
    for (uint32_t done = 0; done < prefetch.num_chunks && !block.pipeline.posted().has_passed(1); ++done) {
      if (done == prefetch.early_chunks) ptx::await_last_kernel();
      const uint32_t began = clock();
      ptx::bulk_prefetch(chunk, WeightPrefetch::kChunkBytes);
      chunk += prefetch.chunk_stride();
      while (uint32_t(clock()) - began < kCyclesPerChunk) {
      }
    }
  }
  __syncwarp();
  ptx::await_last_kernel();
  block.record.start();
}

}  // namespace megamoe::kernels::fused
