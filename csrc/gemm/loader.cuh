// The one thread that posts tasks and feeds their stages with bulk copies.
#pragma once

#include "gemm/bias_loads.cuh"
#include "gemm/build.cuh"
#include "gemm/k_stream.cuh"
#include "gemm/stage_allocator.cuh"

namespace megamoe::gemm {

// Its tile has no rows, which ends the stream of tasks.
MEGAMOE_DEVICE GemmItem end_of_items() { return {.num_blocks = 1}; }

// One thread's instructions are slow beside the math warps', so its loop over stages is kept short.
template <class Build>
class Loader {
  using Stream = KStream<Build>;

 public:
  MEGAMOE_DEVICE explicit Loader(const Pipeline& pipeline) : pipeline_(pipeline), stages_(pipeline) {}

  // Lane 0 runs this alone. `source` has:
  //   draw()                          starts to fetch the next item
  //   post_next(loader)               posts that item, or end_of_items()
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
        stream = Stream(task, task.k_stage<Build>(), source.operands(task));
        first = load_weights_ahead(stream, task, source);
      }

      // The next item is drawn four stages from the end and decoded two from it, while the ring is
      // still full. A short task would be kept waiting, so all its loads go first. A task with
      // little of HBM will end late, and leaves the first items to those with more.
      const int draw_at = task.memory_share < kUsualMemoryShare ? 2 : 4;
#pragma unroll 1
      for (int stages_left = is_real ? 4 : 0; stages_left >= 0; stages_left -= 2) {
        first = load_stages(stream, first, stream.k_blocks() - stages_left * stream.depth(),
                            task.memory_share * stream.stages_per_share());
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
    const BlockTraits traits = Build::traits(encoding);
    const int blocks_per_task = can_pair<typename Build::MainLoop, typename Build::Tokens>(
                                    traits.pairs_blocks, traits.tile_width(tile.num_rows))
                                    ? item.num_blocks
                                    : 1;
#pragma unroll 1
    for (int done = 0; done < item.num_blocks; done += blocks_per_task)
      post({.layer = layer,
            .tile = tile.index,
            .expert = table.expert_in_weights(tile.expert),
            .first_row = first_row,
            .num_rows = tile.num_rows,
            .first_block = item.first_block + done,
            .num_blocks = blocks_per_task,
            .k_blocks = lines_in<typename Build::Tokens>(weights.k),
            .weights_read_once = tile.tiles_in_expert == 1,
            .memory_share = uint8_t(memory_share),
            .encoding = encoding,
            .is_shared = table.is_shared(tile.expert)});
  }

 private:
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
    const uint32_t period = stream.stage_size() / kHbmBytesPerCycle;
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
    const OutputStage stage = task.output_stage<Build>();
    stages_.template claim<true>(pipeline_, stage.size());
    const uint32_t loaded = barrier(stages_.cursor), base = stages_.cursor.address;
    if (Build::has(kBiases) && ptx::elect_lane_zero()) load_biases(task, operands, stage, base, loaded);
    const uint32_t per_token = task.word_bytes(), per_row = task.weight_rows(operands.weights) * 4;
    const float* row_scales = Build::traits(task.encoding).source == BlockSource::kInPlace
                                  ? kNeutralBiases.factors
                                  : operands.weights.row_scale(task.expert, task.first_block * kBlockRows);
    constexpr bool kHasScales = Build::Tokens::kHasScales;
    const int row = task.first_row;
    if (ptx::elect_lane_zero()) {
      ptx::mbarrier_arrive_expecting(loaded, per_row + (kHasScales + (operands.tags != nullptr)) * per_token);
      ptx::bulk_load(base + stage.row_scales_at(), row_scales, per_row, loaded);
      if (kHasScales) ptx::bulk_load(base + stage.token_scales_at(), operands.tokens.scales + row, per_token, loaded);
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
