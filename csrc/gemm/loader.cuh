// The one thread that posts tasks and feeds their stages with bulk copies.
#pragma once

#include "gemm/bias.cuh"
#include "gemm/build.cuh"
#include "ptx/hints.cuh"

namespace megamoe::gemm {

// The copies that fill one task's K stages. A stage gets its weights, and then or later its tokens.
template <class Build>
class KStream {
 public:
  KStream() = default;
  MEGAMOE_DEVICE KStream(const Task& task, const Operands& operands)
      : encoding_(task.encoding),
        weights_(operands.weights.blocks +
                 operands.weights.block_index(task.expert, task.first_block, 0) * block_bytes()),
        tokens_(operands.tokens.line(0, task.first_row)),
        policy_(task.weights_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy()),
        token_capacity_(operands.tokens.capacity),
        token_bytes_(task.num_rows * kBlockK),
        token_pitch_(task.k_stage<Build>().token_bytes()),
        second_block_(Build::has(kMxfp4) && task.num_blocks == 2 ? task.k_blocks * block_bytes() : 0),
        stage_size_(task.k_stage<Build>().size()),
        depth_(task.k_stage<Build>().depth()),
        k_blocks_(task.k_blocks) {
    // Or the compiler would work these out again for every stage.
    ptx::pin(weights_);
    ptx::pin(tokens_);
  }

  MEGAMOE_DEVICE uint32_t stage_size() const { return stage_size_; }
  MEGAMOE_DEVICE int depth() const { return depth_; }
  MEGAMOE_DEVICE int k_blocks() const { return k_blocks_; }

  // Both take the stages in order; this one starts at K block `first`. kDeep may be false when the depth is 1.
  template <bool kDeep = true>
  MEGAMOE_DEVICE void load_weights(int first, uint32_t stage, uint32_t barrier) {
    const uint32_t depth = kDeep ? depth_ : 1, count = kDeep ? lesser(depth_, k_blocks_ - first) : 1;
    const uint32_t bytes = count * block_bytes(), to = stage + depth * token_pitch_;
    ptx::mbarrier_arrive_expecting(barrier, count * (token_bytes_ + (second_block_ ? 2 : 1) * block_bytes()));
    ptx::bulk_load(to, weights_, bytes, barrier, policy_);
    if (second_block_) ptx::bulk_load(to + depth * block_bytes(), weights_ + second_block_, bytes, barrier, policy_);
    weights_ += bytes;
  }

  template <bool kDeep = true>
  MEGAMOE_DEVICE void load_tokens(int first, uint32_t stage, uint32_t barrier) {
    int count = kDeep ? lesser(depth_, k_blocks_ - first) : 1;
#pragma unroll 1
    do {
      ptx::bulk_load(stage, tokens_, token_bytes_, barrier);
      tokens_ += size_t(token_capacity_) * kBlockK;
      stage += token_pitch_;
    } while (--count > 0);
  }

 private:
  MEGAMOE_DEVICE uint32_t block_bytes() const { return megamoe::block_bytes(Build::known(encoding_)); }

  Encoding encoding_;
  const uint8_t* weights_;
  const Fp8* tokens_;
  uint64_t policy_;
  uint32_t token_capacity_, token_bytes_, token_pitch_, second_block_, stage_size_;
  int depth_, k_blocks_;
};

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
    cursor.step(prefetch.output_stage().size());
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

// One thread's instructions are slow beside the math warps', so its loop over stages is kept short.
template <class Build>
class Loader {
  using Stream = KStream<Build>;

 public:
  MEGAMOE_DEVICE explicit Loader(const Pipeline& pipeline) : pipeline_(pipeline), stages_(pipeline) {}

  // Lane 0 runs this alone. `source` has:
  //   draw()                          starts to fetch the next item
  //   post_next(loader)               posts that item, or finishes
  //   operands(task)
  //   await_tokens(task, meanwhile)   returns once the tile's rows are staged
  template <class Source>
  MEGAMOE_DEVICE void run(Source& source) {
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      // The task is read back from shared memory, which spares this warp's few registers.
      const Task& task = pipeline_.task(count);
      if (task.num_rows == 0) return;
      // The code prefetch has nothing to load, and only passes through to share the code that posts.
      const bool is_real = count > 0;
      Stream stream{};
      int first = 0;
      if (is_real) {
        stream = Stream(task, source.operands(task));
        first = load_weights_ahead(stream, task, source);
      }

      // The next item is drawn four stages from the end and decoded two from it, while the ring is
      // still full. A short task would be kept waiting, so all its loads go first. A task with
      // little of HBM will end late, and leaves the first items to those with more.
      const int draw_at = task.memory_share < kUsualMemoryShare ? 2 : 4;
#pragma unroll 1
      for (int stages_left = is_real ? 4 : 0; stages_left >= 0; stages_left -= 2) {
        first = load_stages(stream, first, stream.k_blocks() - stages_left * stream.depth(), task.memory_share);
        if (stages_left == 0 && is_real) load_output_stage(task, source.operands(task));
        if (num_posted_ > count + 1) continue;
        if (stages_left == draw_at) {
          source.draw();
        } else if (stages_left == 0 || (stages_left < draw_at && stream.k_blocks() > 2 * stream.depth())) {
          source.post_next(*this);
        }
      }
    }
  }

  MEGAMOE_DEVICE void post(Layer layer, const GemmItem& item, const TileTable& table, const PackedWeights& weights,
                           int first_row, int memory_share) {
    const Tile& tile = item.tile;
    const Encoding encoding = Build::known(weights.encoding);
    const int blocks_per_task =
        can_pair<typename Build::MainLoop>(encoding, tile_width(tile.num_rows)) ? item.num_blocks : 1;
#pragma unroll 1
    for (int done = 0; done < item.num_blocks; done += blocks_per_task)
      post({layer, tile.index, table.expert_in_weights(tile.expert), first_row, tile.num_rows, item.first_block + done,
            blocks_per_task, weights.k_blocks(), tile.tiles_in_expert == 1, uint8_t(memory_share), encoding,
            table.is_shared(tile.expert)});
  }

  MEGAMOE_DEVICE void finish() { post(Task{}); }

 private:
  // About one SM's share of HBM. Weights requested faster than that would queue in front of the
  // very accesses that the tokens are waiting for.
  static constexpr uint32_t kAheadBytesPerCycle = 14;

  MEGAMOE_DEVICE void post(const Task& task) {
    if (num_posted_ >= kTaskSlots) pipeline_.retired().await(num_posted_ - kTaskSlots);
    pipeline_.task(num_posted_) = task;
    pipeline_.posted().arrive(num_posted_++);
  }

  MEGAMOE_DEVICE uint32_t barrier(const StageCursor& cursor) const { return pipeline_.loaded().at(cursor.count); }

  // Loads weights for as long as the tokens are not there. Returns the first K block not yet loaded.
  template <class Source>
  MEGAMOE_DEVICE int load_weights_ahead(Stream& stream, const Task& task, Source& source) {
    StageCursor behind = stages_.cursor;
    int ahead = 0;
    const uint32_t period = stream.stage_size() / kAheadBytesPerCycle;
    uint32_t due = clock();
    source.await_tokens(task, [&] {
      if (ahead >= stream.k_blocks() || int32_t(uint32_t(clock()) - due) < 0) return;
      if (!stages_.template claim<false>(pipeline_, stream.stage_size())) return;
      if (ptx::elect_lane_zero()) stream.load_weights(ahead, stages_.cursor.address, barrier(stages_.cursor));
      stages_.cursor.step(stream.stage_size());
      ahead += stream.depth();
      due += period;
    });
    // The rows were written by ordinary stores.
    ptx::fence_proxy_global();
    if (ptx::elect_lane_zero()) {
#pragma unroll 1
      for (int first = 0; first < ahead; first += stream.depth(), behind.step(stream.stage_size())) {
        behind.fit(pipeline_, stream.stage_size());
        stream.load_tokens(first, behind.address, barrier(behind));
      }
    }
    return ahead;
  }

  template <bool kDeep>
  MEGAMOE_DEVICE int load_stages(Stream& stream, int first, int end, uint32_t share) {
#pragma unroll 1
    for (; first < end; first += kDeep ? stream.depth() : 1, stages_.cursor.step(stream.stage_size())) {
      // Deep stages are bound by HBM, where more requests only lengthen every other access's wait.
      if (kDeep && stages_.cursor.count >= share) pipeline_.loaded().await(stages_.cursor.count - share);
      stages_.template claim<true>(pipeline_, stream.stage_size());
      stream.template load_weights<kDeep>(first, stages_.cursor.address, barrier(stages_.cursor));
      stream.template load_tokens<kDeep>(first, stages_.cursor.address, barrier(stages_.cursor));
    }
    return first;
  }

  MEGAMOE_DEVICE int load_stages(Stream& stream, int first, int end, uint32_t share) {
    if (!ptx::elect_lane_zero()) return first;
    return stream.depth() == 1 ? load_stages<false>(stream, first, end, share)
                               : load_stages<true>(stream, first, end, share);
  }

  MEGAMOE_DEVICE void load_output_stage(const Task& task, const Operands& operands) {
    const OutputStage stage = task.output_stage();
    stages_.template claim<true>(pipeline_, stage.size());
    const uint32_t loaded = barrier(stages_.cursor), base = stages_.cursor.address;
    if (Build::has(kBiases) && ptx::elect_lane_zero()) load_biases(task, operands, base, loaded);
    const uint32_t per_token = task.word_bytes(), per_row = task.weight_rows(operands.weights) * 4;
    const float* row_scales = operands.weights.row_scale(task.expert, task.first_block * kBlockRows);
    const int row = task.first_row;
    if (ptx::elect_lane_zero()) {
      ptx::mbarrier_arrive_expecting(loaded, per_row + (operands.tags ? 2 : 1) * per_token);
      ptx::bulk_load(base + stage.row_scales_at(), row_scales, per_row, loaded);
      ptx::bulk_load(base + stage.token_scales_at(), operands.tokens.scales + row, per_token, loaded);
      if (operands.tags)
        ptx::bulk_load(base + stage.tags_at(), static_cast<const uint32_t*>(operands.tags) + row, per_token, loaded);
    }
    stages_.cursor.step(stage.size());
  }

  const Pipeline pipeline_;
  StageAllocator<Build> stages_;
  uint32_t num_posted_ = 1;
};

}  // namespace megamoe::gemm
