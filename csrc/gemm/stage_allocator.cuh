// The loader's side of the ring of stages.
#pragma once

#include "gemm/pipeline.cuh"

namespace megamoe::gemm {

// Hands out stages as the math warps give them back.
template <class Build>
class StageAllocator {
  // K stages take over half of their limit and each task has one, so the ring runs out before the barriers do.
  static_assert(2 * (kMostSharedBytes / (Build::MainLoop::kMostStageBytes / 2) + 1) < kMaxStages);

 public:
  MEGAMOE_DEVICE explicit StageAllocator(const Pipeline& pipeline)
      : cursor(StageCursor::start(pipeline)), free_until_(pipeline.ring_end()) {
    const Task& prefetch = pipeline.task(0);
    if (prefetch.k_blocks > 0) cursor.step(prefetch.k_stage<Build>().size());
    pipeline.reused_at(cursor.count) = cursor.address + pipeline.ring_end() - pipeline.ring_begin();
    cursor.step(prefetch.output_stage<Build>().size());
  }

  StageCursor cursor;

  // Fits the cursor to `size` free bytes. Without kBlocking, returns false if they are still in use.
  template <bool kBlocking>
  MEGAMOE_DEVICE bool claim(const Pipeline& pipeline, uint32_t size) {
    const uint32_t ring_bytes = pipeline.ring_end() - pipeline.ring_begin();
    // Positions count on through the laps, so that a plain difference shows an overlap.
    if (cursor.fit(pipeline, size)) lap_ += ring_bytes;
    const uint32_t start = lap_ + cursor.address;
    pipeline.reused_at(cursor.count) = start + ring_bytes;
#pragma unroll 1
    while (int32_t(start + size - free_until_) > 0) {
      const uint32_t then_free_until = pipeline.reused_at(oldest_ + 1);
      if constexpr (kBlocking) {
        pipeline.consumed().await(oldest_);
      } else if (!pipeline.consumed().has_passed(oldest_)) {
        return false;
      }
      ++oldest_;
      free_until_ = then_free_until;
    }
    // The math warps read these bytes with ordinary loads.
    ptx::fence_proxy_shared();
    return true;
  }

 private:
  uint32_t free_until_;
  uint32_t lap_ = 0;
  uint32_t oldest_ = 0;  // the first stage not known to be consumed
};

}  // namespace megamoe::gemm
