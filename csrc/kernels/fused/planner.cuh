// The helper warps' first role: they derive the call's tiles and schedule from all ranks' routes.
#pragma once

#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

// Once weights are streaming, a miss on a counter or a half-written sector waits behind them all.
template <class Build>
MEGAMOE_DEVICE void prefetch_bookkeeping(const Block<Build>& block) {
  const BufferLayout& layout = block.rank.layout;
  const size_t at = (blockIdx.x * kWarpThreads + WarpTeam().lane()) * 128;
  if (at < lesser(layout.outbox.offset,
                  layout.routes.offset + block.call.inputs.routing.num_tokens * block.rank.shape.topk * sizeof(Route)))
    ptx::prefetch_line(block.rank.symmetric[block.rank.index] + at);
  if (at < layout.tokens.offset) ptx::prefetch_line(block.rank.scratch + at);
}

// All but the reporter, which prefetches weights meanwhile.
template <class Build>
MEGAMOE_DEVICE void plan(const Block<Build>& block) {
  constexpr int kPlanners = kWarpgroupThreads - kWarpThreads;
  const int thread = threadIdx.x - (helper_role() == kLoader ? gemm::kMathThreads : gemm::kBlockThreads - kPlanners);
  if (thread >= kPlanners - kWarpThreads) prefetch_bookkeeping(block);
  block.record(Activity::kAwaitRouting);
  if (!block.protocol().receive_route_offsets(block.tables().routes(), thread, kPlanners))
    block.shared.routing_lost = true;
  ptx::barrier_sync(gemm::kPlannerBarrier, kPlanners);
  if (helper_role() == kLoader) {
    block.record(Activity::kPlan);
    block.tables().routes().tile(WarpTeam(), block.rank.shape, !block.shared.routing_lost, block.tables().tiles(),
                                 Build::tile_limit(), block.call.shared_rows());
    if (thread == 0)
      block.shared.schedule =
          Schedule::of(block.rank.shape, block.tables().tiles(), block.rank.layout.ring_rows, block.rank.num_workers,
                       block.call.up.num_rows, block.call.shared_up.num_rows, Build::pairing());
    __syncwarp();
    block.pipeline.planned().arrive(0);
  }
  block.await_plan();
  // Every peer is in this call now, so it will end whichever SMs the next kernel takes to wait on.
  ptx::let_next_kernel_start();
  block.record(Activity::kNone);
}

// One block does what a call does once.
template <class Build>
MEGAMOE_DEVICE void account_for_call(const Block<Build>& block) {
  if (block.ticket(Queue::kGemms) != 0) return;
  block.protocol().send_identity(WarpTeam(), block.call.identity_source);
  if (block.call.statistics) block.tables().tiles().add_counts_to(WarpTeam(), block.call.statistics);
  block.protocol().check_identities(WarpTeam());
  if (WarpTeam().lane() == 0) block.protocol().finish_check(block.schedule());
  __syncwarp();
}

}  // namespace megamoe::kernels::fused
