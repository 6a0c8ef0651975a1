// The one thread that posts tasks and feeds their stages with bulk copies.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/pipeline.cuh"

namespace megamoe::sm90 {

struct Operands {
  const PackedWeights& weights;
  StagedRows tokens;
  const void* tags;  // a word for each staged row that the epilogue wants, or null
};

// The copies that fill one task's K stages.
class KStream {
 public:
  MEGAMOE_DEVICE KStream(const Task& task, const Operands& operands, bool read_once)
      : weights_(operands.weights.block(task.expert, task.first_block, 0)),
        tokens_(operands.tokens.line(0, task.first_row)),
        policy_(read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy()),
        token_capacity_(operands.tokens.capacity),
        token_bytes_(task.num_rows * kBlockK),
        token_pitch_(task.k_stage().token_bytes()),
        depth_(task.k_stage().depth()),
        second_block_(task.num_blocks == 2 ? task.k_blocks * kBlockBytes : 0),
        stage_size_(task.k_stage().size()),
        weights_left_(task.k_blocks),
        tokens_left_(task.k_blocks) {}

  MEGAMOE_DEVICE uint32_t stage_size() const { return stage_size_; }
  MEGAMOE_DEVICE bool has_more_than(int num_stages) const { return weights_left_ > num_stages * depth_; }

  // Each stage gets its weights, and then or later its tokens.
  MEGAMOE_DEVICE void load_weights(uint32_t stage, uint32_t barrier) {
    const uint32_t k_blocks = lesser(depth_, weights_left_), bytes = k_blocks * kBlockBytes, to = stage + depth_ * token_pitch_;
    ptx::mbarrier_arrive_expecting(barrier, k_blocks * token_bytes_ + (second_block_ ? 2 : 1) * bytes);
    if (ptx::elect_lane_zero()) {
      ptx::bulk_load(to, weights_, bytes, barrier, policy_);
      if (second_block_) ptx::bulk_load(to + depth_ * kBlockBytes, weights_ + second_block_, bytes, barrier, policy_);
    }
    weights_ += bytes;
    weights_left_ -= k_blocks;
  }

  MEGAMOE_DEVICE void load_tokens(uint32_t stage, uint32_t barrier) {
    const int end = greater(tokens_left_ - depth_, 0);
#pragma unroll 1
    do {
      if (ptx::elect_lane_zero()) ptx::bulk_load(stage, tokens_, token_bytes_, barrier);
      stage += token_pitch_;
      tokens_ += size_t(token_capacity_) * kBlockK;
    } while (--tokens_left_ > end);
  }

 private:
  const uint8_t* weights_;
  const Fp8* tokens_;
  uint64_t policy_;
  uint32_t token_capacity_, token_bytes_, token_pitch_;
  int depth_;
  uint32_t second_block_, stage_size_;
  int weights_left_, tokens_left_;  // K blocks
};

class Loader {
 public:
  MEGAMOE_DEVICE explicit Loader(const Pipeline& pipeline) : pipeline_(pipeline), cursor_(StageCursor::start(pipeline)) {}

  // operands_of(layer) gives a GEMM's Operands.
  // await_tokens(meanwhile) returns once the tile's rows are staged; weights load in the meantime.
  // near_end() is called shortly before the item's last load.
  template <class OperandsOf, class AwaitTokens, class NearEnd>
  MEGAMOE_DEVICE void load(Layer layer, const GemmItem& item, int first_row, OperandsOf operands_of,
                           AwaitTokens await_tokens, NearEnd near_end) {
    const Tile& tile = item.tile;
    const bool splits = item.num_blocks == 2 && !can_pair(tile_width(tile.num_rows));
    const bool read_once = tile.tiles_in_expert == 1;
    post({layer, tile.index, tile.expert, first_row, tile.num_rows, item.first_block, splits ? 1 : item.num_blocks,
          operands_of(layer).weights.k_blocks()});
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      // The task is read back from shared memory, which spares this warp's few registers.
      const Task& task = pipeline_.task(num_posted_ - 1);
      KStream stream(task, operands_of(task.layer), read_once);
      if (is_first) load_weights_ahead(stream, await_tokens);
      const bool is_last = !is_first || !splits;
      load_until(stream, kNearEnd);
      if (is_last) near_end();
      load_until(stream, 0);
      load_output_stage(task, operands_of(task.layer));
      if (is_last) return;
      Task second = task;
      ++second.first_block;
      post(second);
    }
  }

  MEGAMOE_DEVICE void finish() { post(Task{}); }

 private:
  static constexpr int kNearEnd = 1;  // stages

  MEGAMOE_DEVICE void post(const Task& task) {
    if (num_posted_ >= kTaskSlots) pipeline_.retired().await(num_posted_ - kTaskSlots);
    pipeline_.task(num_posted_) = task;
    pipeline_.posted().arrive(num_posted_++);
  }

  template <class AwaitTokens>
  MEGAMOE_DEVICE void load_weights_ahead(KStream& stream, AwaitTokens await_tokens) {
    StageCursor behind = cursor_;
    await_tokens([&] {
#pragma unroll 1
      for (; stream.has_more_than(0) && claim<false>(stream.stage_size()); cursor_.step(stream.stage_size()))
        stream.load_weights(cursor_.address, pipeline_.loaded().at(cursor_.count));
    });
    // The rows were written by ordinary stores.
    ptx::fence_proxy_global();
#pragma unroll 1
    for (; behind.count != cursor_.count; behind.step(stream.stage_size())) {
      behind.fit(pipeline_, stream.stage_size());
      stream.load_tokens(behind.address, pipeline_.loaded().at(behind.count));
    }
  }

  MEGAMOE_DEVICE void load_until(KStream& stream, int stages_left) {
#pragma unroll 1
    for (; stream.has_more_than(stages_left); cursor_.step(stream.stage_size())) {
      claim<true>(stream.stage_size());
      stream.load_weights(cursor_.address, pipeline_.loaded().at(cursor_.count));
      stream.load_tokens(cursor_.address, pipeline_.loaded().at(cursor_.count));
    }
  }

  MEGAMOE_DEVICE void load_output_stage(const Task& task, const Operands& operands) {
    const OutputStage stage{task.width(), task.num_blocks};
    claim<true>(stage.size());
    const uint32_t barrier = pipeline_.loaded().at(cursor_.count), base = cursor_.address;
    const uint32_t per_token = task.staged_rows() * 4, per_row = task.num_blocks * kBlockRows * 4;
    ptx::mbarrier_arrive_expecting(barrier, per_row + (operands.tags ? 2 : 1) * per_token);
    ptx::bulk_load(base + stage.row_scales_at(), operands.weights.row_scale(task.expert, task.first_block * kBlockRows), per_row, barrier);
    ptx::bulk_load(base + stage.token_scales_at(), operands.tokens.scales + task.first_row, per_token, barrier);
    if (operands.tags) ptx::bulk_load(base + stage.tags_at(), static_cast<const uint32_t*>(operands.tags) + task.first_row, per_token, barrier);
    cursor_.step(stage.size());
  }

  // Makes the next `size` bytes of the ring free, or without kBlocking says whether they are.
  template <bool kBlocking>
  MEGAMOE_DEVICE bool claim(uint32_t size) {
    const uint32_t ring_bytes = pipeline_.ring_end() - pipeline_.ring_begin();
    StageCursor next = cursor_;
    // Positions count on through the laps, so that a plain difference shows an overlap.
    const uint32_t lap = lap_ + (next.fit(pipeline_, size) ? ring_bytes : 0), start = lap + next.address;
#pragma unroll 1
    for (; oldest_ != next.count; ++oldest_) {
      const bool overlaps = start + size - pipeline_.stage_start(oldest_) > ring_bytes;
      if (!overlaps && next.count - oldest_ < kMaxStages) break;
      if constexpr (kBlocking) {
        pipeline_.consumed().await(oldest_);
      } else if (!pipeline_.consumed().has_passed(oldest_)) {
        return false;
      }
    }
    // The math warps read these bytes with ordinary loads.
#ifndef X_NO_FENCE
    ptx::fence_proxy_shared();
#endif
    pipeline_.stage_start(next.count) = start;
    cursor_ = next;
    lap_ = lap;
    return true;
  }

  const Pipeline pipeline_;
  StageCursor cursor_;
  uint32_t lap_ = 0;
  uint32_t oldest_ = 0;  // the first stage not known to be consumed
  uint32_t num_posted_ = 0;
};

}  // namespace megamoe::sm90
