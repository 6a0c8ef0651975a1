// What the loader and the math warps share: a short queue of tasks, and a ring of stages whose size
// follows the task, so that tiles of every width keep the whole of shared memory in flight.
#pragma once

#include "gemm/task.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"

namespace megamoe::gemm {

constexpr uint32_t kMaxStages = 32;
constexpr uint32_t kTaskSlots = 4;

constexpr uint32_t kMostSharedBytes = 227 * 1024;

// An mbarrier for each of kSlots slots, used over and over by a running count.
template <uint32_t kSlots>
struct BarrierRing {
  using Storage = uint64_t[kSlots];
  uint32_t first;    // shared address
  uint32_t timeout;  // shared address of the limit on a wait

  MEGAMOE_DEVICE uint32_t at(uint32_t count) const { return first + count % kSlots * sizeof(uint64_t); }
  MEGAMOE_DEVICE void arrive(uint32_t count) const { ptx::mbarrier_arrive(at(count)); }
  MEGAMOE_DEVICE bool has_passed(uint32_t count) const { return ptx::mbarrier_test(at(count), count / kSlots % 2); }

  // Waits inside a block last only as long as the protocol's bounded waits behind them. Their own
  // limit is well past those, so reaching it means a bug, and it traps.
  MEGAMOE_DEVICE void await(uint32_t count) const { ptx::mbarrier_wait(at(count), count / kSlots % 2, timeout); }
};

using StageBarriers = BarrierRing<kMaxStages>;
using TaskBarriers = BarrierRing<kTaskSlots>;

// Lies at the start of shared memory.
struct PipelineStorage {
  // The barriers, by who arrives at them: one thread, every math thread, or one warp.
  StageBarriers::Storage loaded;
  TaskBarriers::Storage posted, retired;
  StageBarriers::Storage consumed;
  TaskBarriers::Storage stored;
  BarrierRing<1>::Storage planned;
  Task tasks[kTaskSlots];
  uint32_t reused_at[kMaxStages];  // the loader's own
  uint32_t timeout;
};

class Pipeline {
 public:
  // The ring takes the shared memory from `free` on. Whole warps construct this: the shuffles put
  // the addresses in uniform registers, which the compiler would otherwise refill in the main loop.
  MEGAMOE_DEVICE Pipeline(PipelineStorage& storage, const void* free, uint32_t shared_bytes)
      : base_(WarpTeam().first(ptx::shared_address(&storage))),
        ring_begin_(WarpTeam().first(round_up(ptx::shared_address(free), kStageAlignment))),
        shared_bytes_(shared_bytes) {}

  // All threads call this, then synchronize. Every lane arrives for itself: that costs nothing, and racecheck
  // does not follow one lane arriving for its warp.
  MEGAMOE_DEVICE void init(uint64_t timeout_ns) const {
    // A warp initializes barriers one at a time, so the block's last warps share the work.
    constexpr uint32_t kWarps = 8, kConsumed = offsetof(PipelineStorage, consumed);
    constexpr uint32_t kPlanned = offsetof(PipelineStorage, planned);
    const uint32_t warp = kBlockThreads / kWarpThreads - 1 - warp_index();
    if (warp < kWarps && WarpTeam().lane() == 0) {
#pragma unroll 1
      for (uint32_t at = warp * sizeof(uint64_t); at <= kPlanned; at += kWarps * sizeof(uint64_t))
        ptx::mbarrier_init(base_ + at, at < kConsumed ? 1 : at < kPlanned ? kMathThreads : kWarpThreads);
    }
    if (threadIdx.x == 0) storage().timeout = (8 * timeout_ns >> 32) + 2;
    ptx::fence_proxy_shared();
  }

  // One thread calls this after init(), and before the loader starts. The stages count as loaded as they are.
  MEGAMOE_DEVICE void post_code_prefetch(const Task& prefetch) const {
    task(0) = prefetch;
    posted().arrive(0);
    loaded().arrive(0);
    if (prefetch.k_blocks > 0) loaded().arrive(1);
  }

  // Loader to math, and back.
  MEGAMOE_DEVICE StageBarriers loaded() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, loaded)), timeout()};
  }
  MEGAMOE_DEVICE StageBarriers consumed() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, consumed)), timeout()};
  }
  // Loader to math, math to the reporter, and the reporter to the loader.
  MEGAMOE_DEVICE TaskBarriers posted() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, posted)), timeout()};
  }
  MEGAMOE_DEVICE TaskBarriers stored() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, stored)), timeout()};
  }
  MEGAMOE_DEVICE TaskBarriers retired() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, retired)), timeout()};
  }
  // From whoever makes the schedule to every warp.
  MEGAMOE_DEVICE BarrierRing<1> planned() const {
    return {base_ + uint32_t(offsetof(PipelineStorage, planned)), timeout()};
  }

  MEGAMOE_DEVICE Task& task(uint32_t count) const { return storage().tasks[count % kTaskSlots]; }
  MEGAMOE_DEVICE uint32_t& reused_at(uint32_t count) const { return storage().reused_at[count % kMaxStages]; }
  MEGAMOE_DEVICE uint32_t ring_begin() const { return ring_begin_; }
  MEGAMOE_DEVICE uint32_t ring_end() const { return base_ + shared_bytes_; }

 private:
  MEGAMOE_DEVICE PipelineStorage& storage() const { return *ptx::shared_pointer<PipelineStorage>(base_); }
  MEGAMOE_DEVICE uint32_t timeout() const { return base_ + offsetof(PipelineStorage, timeout); }

  uint32_t base_, ring_begin_, shared_bytes_;
};

// The loader and the math warps each step a cursor through the same sizes, and so agree on addresses.
struct StageCursor {
  uint32_t count;    // stages before this one
  uint32_t address;  // where it starts, if it fits

  MEGAMOE_DEVICE static StageCursor start(const Pipeline& pipeline) { return {0, pipeline.ring_begin()}; }

  // Returns whether the ring wrapped.
  MEGAMOE_DEVICE bool fit(const Pipeline& pipeline, uint32_t size) {
    const bool wraps = address + size > pipeline.ring_end();
    address = wraps ? pipeline.ring_begin() : address;
    return wraps;
  }
  MEGAMOE_DEVICE void step(uint32_t size) {
    ++count;
    address += size;
  }
};

// One thread's loop: calls report(task) once all of a task's stores are issued. The math warps
// leave this to another warp because the fence of a release would stall them.
template <class Report>
MEGAMOE_DEVICE void report_tasks(const Pipeline& pipeline, Report report) {
  for (uint32_t count = 0;; ++count) {
    pipeline.stored().await(count);
    const Task task = pipeline.task(count);
    if (task.num_rows == 0) return;
    pipeline.retired().arrive(count);
    if (count > 0) report(task);
  }
}

}  // namespace megamoe::gemm
