// The loader's warp, until the plan is made: see core/weight_prefetch.h.
#pragma once

#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

constexpr uint32_t kNoExpert = UINT32_MAX;

// One of the lowest local experts that this rank's first slots name, since the GEMM starts with those.
template <class Build>
MEGAMOE_DEVICE uint32_t expert_to_prefetch(const Block<Build>& block) {
  if (Build::has(kSharedExpert) && block.call.has_shared()) return 0;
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

template <class Build>
MEGAMOE_DEVICE void prefetch_weights(const Block<Build>& block) {
  const WeightPrefetch& prefetch = block.call.prefetch;
  if (prefetch.num_chunks == 0) return;
  const uint32_t expert = expert_to_prefetch(block);
  if (expert == kNoExpert || WarpTeam().lane() != 0 || !ptx::elect_lane_zero()) return;
  const uint8_t* chunk = prefetch.first_chunk(expert, blockIdx.x);
  uint32_t due = clock();
#pragma unroll 1
  for (uint32_t left = prefetch.num_chunks; left > 0 && !block.pipeline.planned().has_passed(0);) {
    if (int32_t(uint32_t(clock()) - due) < 0) continue;
    ptx::bulk_prefetch(chunk, prefetch.chunk_bytes);
    chunk += prefetch.stride, due += prefetch.cycles_per_chunk, --left;
  }
}

}  // namespace megamoe::kernels::fused
