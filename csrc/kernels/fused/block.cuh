// What the roles of one block of the fused kernel share, and how the block starts and ends a call.
#pragma once

#include "device/inputs.cuh"
#include "gemm/build.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/dependent_launch.cuh"

namespace megamoe::kernels::fused {

enum HelperRole : int { kLoader, kReporter, kPuller, kRestager };

// Negative in a math warp.
MEGAMOE_DEVICE HelperRole helper_role() { return HelperRole(warp_index() - gemm::kMathWarps); }

// The start of a block's shared memory. The tables follow it, then the ring of stages, and any window for pulls.
struct SharedStorage {
  gemm::PipelineStorage pipeline;
  Schedule schedule;
  InputState inputs;
  Stamp call;
  uint32_t tickets[int(Queue::kCount)];
  int marks_recorded[int(Track::kCount)];
  bool routing_lost;
};

template <class Build>
struct Block {
  static constexpr int kPullers = Build::Tokens::kHasScales ? 1 : 2;  // With nothing to restage, that warp pulls too.
  static constexpr uint32_t kPullWindowBytes = kPullers == 1 ? Build::MainLoop::kSpareSharedBytes : 0;

  const Rank& rank;
  const FusedCall& call;
  SharedStorage& shared;
  const gemm::Pipeline pipeline;
  const typename Build::Recorder record;

  MEGAMOE_DEVICE Block(const Rank& rank, const FusedCall& call, SharedStorage& shared)
      : rank(rank),
        call(call),
        shared(shared),
        pipeline(shared.pipeline, tables().end(), Build::MainLoop::shared_bytes() - kPullWindowBytes),
        record(call.timeline, shared.marks_recorded) {}

  // An opaque copy. Without it the compiler hoists every address out of a mover's loops, and spills it.
  MEGAMOE_DEVICE Block rematerialized() const { return {(&rank)[ptx::opaque_zero()], call, shared, pipeline}; }

  MEGAMOE_DEVICE DeviceProtocol protocol() const { return {rank, shared.call}; }
  MEGAMOE_DEVICE const Schedule& schedule() const { return shared.schedule; }
  MEGAMOE_DEVICE uint32_t& ticket(Queue queue) const {
    return queue == Queue::kInputs ? shared.inputs.ticket : shared.tickets[int(queue)];
  }
  MEGAMOE_DEVICE void await_plan() const { pipeline.planned().await(0); }
  MEGAMOE_DEVICE CallTables tables() const {
    return {reinterpret_cast<int*>(&shared + 1), rank.shape, Build::has(kSharedExpert)};
  }
  MEGAMOE_DEVICE Inbox inbox() const { return rank.ring_inbox(schedule().ring_capacity()); }
  MEGAMOE_DEVICE bool is_shared(const Tile& tile) const { return tables().tiles().is_shared(tile.expert); }

  // In a light call the first half of the blocks to enter pull, while the others prefetch code.
  MEGAMOE_DEVICE int num_head_pullers() const {
    return call.estimate.is_light ? (rank.num_workers + 1) / 2 : rank.num_workers;
  }

 private:
  MEGAMOE_DEVICE Block(const Rank& rank, const FusedCall& call, SharedStorage& shared, const gemm::Pipeline& pipeline)
      : rank(rank), call(call), shared(shared), pipeline(pipeline), record(call.timeline, shared.marks_recorded) {}
};

// A block will find the counters in L2, and whichever gets a job its first inputs.
template <class Build>
MEGAMOE_DEVICE void prefetch_inputs(const Block<Build>& block) {
  const auto& [x, routing, jobs] = block.call.inputs;
  const int token = blockIdx.x * jobs.tokens_per_job, slot = blockIdx.x * 16;
  const auto* counters = reinterpret_cast<const Counter*>(block.rank.own(block.rank.layout.control));
  if (WarpTeam().lane() < sizeof(Control) / sizeof(Counter)) ptx::prefetch_line(counters + WarpTeam().lane());
  if (WarpTeam().lane() != 0) return;
  if (slot < routing.num_tokens * block.rank.shape.topk) {
    ptx::prefetch_line(static_cast<const int32_t*>(routing.ids) + (routing.ids_are_64_bit ? 2 : 1) * slot);
    ptx::prefetch_line(routing.weights + slot);
  }
  if (token < routing.num_tokens) prefetch_tokens(x, token, 1);
}

// All threads. The first ticket of the queues that every block uses is drawn here, so that the round trips overlap.
template <class Build>
MEGAMOE_DEVICE void enter(const Block<Build>& block) {
  if (warp_index() == 3) prefetch_inputs(block);
  block.pipeline.init(block.rank.timeout_ns);
  // The reporter goes ahead to prefetch weights. It meets the rest again through the pipeline's barriers.
  if (helper_role() == kReporter) {
    ptx::barrier_arrive(gemm::kBlockBarrier, gemm::kBlockThreads);
    return ptx::barrier_sync(gemm::kSetUpBarrier, gemm::kBlockThreads);
  }
  ptx::barrier_arrive(gemm::kSetUpBarrier, gemm::kBlockThreads);
  // The kernel before may still be running. Nothing above reads or writes global memory.
  ptx::await_last_kernel();
  block.record.start();
  if (warp_index() == 1 && WarpTeam().lane() < int(Queue::kHeadPulls))
    block.ticket(Queue(WarpTeam().lane())) = DeviceProtocol::draw(block.rank, Queue(WarpTeam().lane()));
  if (threadIdx.x == 2 * kWarpThreads) {
    block.shared.call = DeviceProtocol::current_call(block.rank, CallKind::kFused);
    block.shared.routing_lost = false;
  }
  ptx::barrier_sync(gemm::kBlockBarrier, gemm::kBlockThreads);
}

// The helper warps. The reporter has seen the math warps finish their tasks, and their sums need no counter.
template <class Build>
MEGAMOE_DEVICE void leave(const Block<Build>& block) {
  block.record(Activity::kNone);
  __syncwarp();
  ptx::barrier_sync(gemm::kHelperBarrier, kWarpgroupThreads);
  if (helper_role() != kLoader) return;
  const bool is_last = block.protocol().leave(WarpTeam(), block.schedule().num_tiles);
  if (Build::has(kSharedExpert) && is_last && block.protocol().has_failed()) block.call.mark_failed(WarpTeam());
}

}  // namespace megamoe::kernels::fused
