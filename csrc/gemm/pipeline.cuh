// What the loader and the math warps share: a short queue of tasks, and a ring of stages whose size
// follows the task, so that tiles of every width keep the whole of shared memory in flight.
#pragma once

#include "gemm/block.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"

namespace megamoe::gemm {

constexpr uint32_t kStageAlignment = 1024;  // the period of the swizzle
constexpr uint32_t kMaxStages = 32;
constexpr uint32_t kTaskSlots = 4;

// A K stage holds the tile's tokens for `depth` K blocks, then the weights for the same. Narrow tiles
// get deep stages, because one thread issues every copy and could not keep up with small ones.
struct KStage {
  static constexpr uint32_t kMostBytes = 49 * 1024;
  int width, num_blocks;
  Encoding encoding;
  uint32_t most_bytes = kMostBytes;  // unless one K block takes more

  MEGAMOE_INLINE constexpr uint32_t block_bytes() const { return megamoe::block_bytes(encoding); }
  MEGAMOE_INLINE constexpr uint32_t token_bytes() const { return width * kBlockK; }
  MEGAMOE_INLINE constexpr uint32_t bytes_per_k_block() const { return token_bytes() + num_blocks * block_bytes(); }
  MEGAMOE_INLINE constexpr uint32_t depth() const {
    const uint32_t bytes = bytes_per_k_block();
    return 4 * bytes <= most_bytes ? 4 : 2 * bytes <= most_bytes ? 2 : 1;
  }
  MEGAMOE_INLINE constexpr uint32_t block_at(int block) const {
    return depth() * (token_bytes() + block * block_bytes());
  }
  MEGAMOE_INLINE constexpr uint32_t size() const { return round_up(depth() * bytes_per_k_block(), kStageAlignment); }
};

// A task's last stage brings its scales and biases, and gives the epilogue room to transpose the sums.
struct OutputStage {
  static constexpr int kLineBytes = kSlabRows * sizeof(Bf16);  // one token's outputs from one slab
  int width, num_blocks;

  MEGAMOE_INLINE constexpr uint32_t slab_at(int slab) const { return slab * width * kLineBytes; }
  MEGAMOE_INLINE constexpr uint32_t token_scales_at() const { return slab_at(num_blocks * kSlabsPerBlock); }
  MEGAMOE_INLINE constexpr uint32_t tags_at() const { return token_scales_at() + width * 4; }
  MEGAMOE_INLINE constexpr uint32_t row_scales_at() const { return tags_at() + width * 4; }
  // As they lie in memory: the task's gates, and then its ups.
  MEGAMOE_INLINE constexpr uint32_t biases_at() const { return row_scales_at() + num_blocks * kBlockRows * 4; }
  MEGAMOE_INLINE constexpr uint32_t bias_factors_at() const { return biases_at() + num_blocks * kBlockRows * 4; }
  MEGAMOE_INLINE constexpr uint32_t size() const { return round_up(bias_factors_at() + width * 4, kStageAlignment); }
};

constexpr uint32_t kMostSharedBytes = 227 * 1024;

// What one GEMM reads.
struct Operands {
  const PackedWeights& weights;
  StagedRows tokens;
  const void* tags;           // a word for each staged row that the epilogue wants, or null
  const float* bias_factors;  // for each staged row, or null for ones
};

// One or two weight blocks times one tile, over all of K.
struct alignas(16) Task {
  Layer layer;
  int tile;
  int expert;
  int first_row;  // in the staged operand
  int num_rows;   // zero ends the stream of tasks
  int first_block;
  int num_blocks;
  int k_blocks;
  bool weights_read_once;
  uint8_t memory_share;  // deep stages in flight
  Encoding encoding;
  bool is_shared;

  MEGAMOE_DEVICE int width() const { return tile_width(num_rows); }
  // Of a word for each row, with the padding.
  MEGAMOE_DEVICE uint32_t word_bytes() const { return round_up<uint32_t>(num_rows, kRowAlignment) * 4; }
  MEGAMOE_DEVICE uint32_t weight_rows(const PackedWeights& weights) const {
    return lesser(num_blocks * kBlockRows, weights.num_rows - first_block * kBlockRows);
  }
  template <class Build>
  MEGAMOE_DEVICE KStage k_stage() const {
    return {width(), num_blocks, Build::known(encoding), Build::MainLoop::kMostStageBytes};
  }
  MEGAMOE_DEVICE OutputStage output_stage() const { return {width(), num_blocks}; }

  // A block's first task stores nothing: it brings code into L2 while the real operands are on their way.
  // It runs the epilogue, after one stage of the main loop that `num_rows` and `k_blocks` would take, if there are
  // rows.
  MEGAMOE_DEVICE static Task code_prefetch(Layer layer, int num_rows = 0, int k_blocks = 0, Encoding encoding = {}) {
    const uint32_t depth = KStage{tile_width(num_rows), 1, encoding}.depth();
    k_blocks = num_rows > 0 ? ((k_blocks - 1) & (depth - 1)) + 1 : 0;
    return {
        .layer = layer, .num_rows = greater(num_rows, 1), .num_blocks = 1, .k_blocks = k_blocks, .encoding = encoding};
  }
};

// An mbarrier for each of kSlots slots, used over and over by a running count.
template <uint32_t kSlots>
struct BarrierRing {
  using Storage = uint64_t[kSlots];
  uint32_t first;     // shared address
  uint32_t timeout;  // shared address of the limit on a wait

  // A warp initializes barriers one at a time, so the block's last eight warps share the work.
  MEGAMOE_DEVICE void init(int num_arrivals) const {
    const int warp = kBlockThreads / kWarpThreads - 1 - warp_index();
    if (warp >= lesser<int>(8, kSlots) || WarpTeam().lane() != 0) return;
#pragma unroll 1
    for (int before = 0; before < kSlots; before += 8)
      ptx::mbarrier_init(at(warp) + before * sizeof(uint64_t), num_arrivals);
  }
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
  StageBarriers::Storage loaded, consumed;
  TaskBarriers::Storage posted, stored, retired;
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
    loaded().init(1);
    consumed().init(kMathThreads);
    posted().init(1);
    stored().init(kMathThreads);
    retired().init(1);
    planned().init(kWarpThreads);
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
