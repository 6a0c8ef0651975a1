// The helper warp that signals finished tasks, so that no math warp stalls on a fence.
#pragma once

#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

template <class Build>
MEGAMOE_DEVICE void report_progress(const Block<Build>& block) {
  if (WarpTeam().lane() != 0 || !ptx::elect_lane_zero()) return;
  gemm::report_tasks(block.pipeline, [&](const gemm::Task& task) {
    block.record(Activity::kSignal, task.tile);
    block.protocol().finish_gemm(block.schedule(), task.layer, task.tile, task.num_blocks);
    block.record(Activity::kNone);
  });
}

}  // namespace megamoe::kernels::fused
