// How the warps that move rows draw their jobs, and report them.
#pragma once

#include "device/transfer.cuh"
#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

template <class Run, class Build>
MEGAMOE_DEVICE void for_each_row_job(const Block<Build>& block, Queue queue, uint32_t first_ticket, int first_row,
                                     int row_bytes, int num_movers, Run run) {
  const WarpTeam warp;
  const int num_rows = warp.first(block.schedule().num_rows - first_row),
            job_rows = rows_per_job(num_rows, row_bytes, num_movers);
  with_row_lanes(job_rows, [&](auto lanes) {
    drain(block.protocol(), queue, first_ticket, num_rows / job_rows, [&](int index) {
      const auto job = RowJob::at(block.rematerialized().tables().tiles(), first_row + index * job_rows, job_rows);
      if (job.num_rows > 0) run(job, lanes);
    });
  });
}

template <class Build>
MEGAMOE_DEVICE void advance(const Block<Build>& block, const RowJob& job, Progress what) {
  __syncwarp();
  block.record(Activity::kSignal, job.tile.index);
  if (WarpTeam().lane() == 0 && ptx::elect_lane_zero()) block.protocol().advance(job.tile.index, what, job.num_rows);
  block.record(Activity::kNone);
}

template <class Build>
MEGAMOE_DEVICE RowTurn ring_turn(const Block<Build>& block, const RowJob& job) {
  return RowTurn::of(job, block.tables().tiles(), block.schedule().ring_row(job));
}

}  // namespace megamoe::kernels::fused
