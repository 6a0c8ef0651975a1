// The bulk copies that fill one task's K stages.
#pragma once

#include "core/matrix_view.h"
#include "gemm/task.cuh"
#include "ptx/barrier.cuh"
#include "ptx/hints.cuh"

namespace megamoe::gemm {

// A stage gets its weights, and then or later its tokens.
template <class Build>
class KStream {
 public:
  KStream() = default;
  MEGAMOE_DEVICE KStream(const Task& task, const KStage& stage, const Operands& operands)
      : encoding_(task.encoding),
        groups_(has_groups() ? operands.weights.groups : WeightGroups()),
        weights_(operands.weights.first_block(task.expert, task.first_block, pitch(task.k_blocks))),
        tokens_(operands.tokens.line(0, task.first_row)),
        policy_(task.weights_read_once ? ptx::evict_first_policy() : ptx::evict_normal_policy()),
        token_capacity_(operands.tokens.capacity),
        token_bytes_(task.num_rows * kLineBytes),
        token_pitch_(stage.token_bytes()),
        second_block_((Build::kMixesEncodings || traits().pairs_blocks) && task.num_blocks == 2 ? pitch(task.k_blocks)
                                                                                                : 0),
        stage_size_(stage.size()),
        depth_(stage.depth()),
        k_blocks_(task.k_blocks) {
    if (is_in_place()) {
      weights_ = reinterpret_cast<const uint8_t*>(&operands.map);
      first_box_ = MatrixView::first_of(operands.weights, Build::kIsTransposed, task.expert, task.first_block);
    }
    // Or the compiler would work these out again for every stage.
    ptx::pin(weights_);
    ptx::pin(tokens_);
  }

  MEGAMOE_DEVICE uint32_t stage_size() const { return stage_size_; }
  MEGAMOE_DEVICE int depth() const { return depth_; }
  MEGAMOE_DEVICE int k_blocks() const { return k_blocks_; }
  // A share of HBM is some 32 KB of weights in flight. Beside BF16 tokens a stage may have only half of that.
  MEGAMOE_DEVICE uint32_t stages_per_share() const {
    if constexpr (sizeof(typename Build::Tokens::Code) == 1) return 1;
    return (second_block_ ? 2 : 1) * depth_ * block_bytes() < 24 * 1024 ? 2 : 1;
  }

  // Both take the stages in order; this one starts at K block `first`. kDeep may be false when the depth is 1.
  template <bool kDeep = true>
  MEGAMOE_DEVICE void load_weights(int first, uint32_t stage, uint32_t barrier) {
    const uint32_t depth = kDeep ? depth_ : 1, count = kDeep ? lesser(depth_, k_blocks_ - first) : 1;
    const uint32_t bytes = count * block_bytes(), to = stage + depth * token_pitch_;
    const uint32_t second = depth * (block_bytes() + traits().window_bytes);
    if (has_groups()) {
      load_window(first, count, 0, to + depth * block_bytes(), barrier);
      if (second_block_) load_window(first, count, second_block_, to + second + depth * block_bytes(), barrier);
    }
    ptx::mbarrier_arrive_expecting(barrier, count * (token_bytes_ + (second_block_ ? 2 : 1) * block_bytes()));
    if (is_in_place()) return load_boxes(first, count, to, second, barrier);
    ptx::bulk_load(to, weights_, bytes, barrier, policy_);
    if (second_block_) ptx::bulk_load(to + second, weights_ + second_block_, bytes, barrier, policy_);
    weights_ += bytes;
  }

  template <bool kDeep = true>
  MEGAMOE_DEVICE void load_tokens(int first, uint32_t stage, uint32_t barrier) {
    int count = kDeep ? lesser(depth_, k_blocks_ - first) : 1;
#pragma unroll 1
    do {
      ptx::bulk_load(stage, tokens_, token_bytes_, barrier);
      tokens_ += size_t(token_capacity_) * kLineBytes;
      stage += token_pitch_;
    } while (--count > 0);
  }

 private:
  static constexpr int kValues = kValuesPerLine<typename Build::Tokens>;

  MEGAMOE_DEVICE BlockTraits traits() const { return Build::traits(encoding_); }
  MEGAMOE_DEVICE uint32_t block_bytes() const { return traits().weight_bytes; }
  MEGAMOE_DEVICE bool has_groups() const { return traits().source == BlockSource::kPackedWithGroups; }
  MEGAMOE_DEVICE bool is_in_place() const { return traits().source == BlockSource::kInPlace; }
  MEGAMOE_DEVICE uint32_t pitch(int k_blocks) const { return k_blocks * block_bytes() + groups_.bytes(); }

  MEGAMOE_DEVICE void load_boxes(int first, int count, uint32_t to, uint32_t second, uint32_t barrier) const {
    const auto load = [&](uint32_t at, int box) {
      ptx::tensor_load<Build::kIsTransposed>(at, weights_, first * kValues, box, barrier, policy_);
    };
#pragma unroll 1
    for (; count > 0; --count, ++first, to += block_bytes()) {
      load(to, first_box_);
      if (second_block_) load(to + second, first_box_ + kSlabsPerBlock);
    }
  }

  // Of the row of blocks that lies `offset` after the first.
  MEGAMOE_DEVICE void load_window(int first, int count, uint32_t offset, uint32_t to, uint32_t barrier) const {
    constexpr int kRuns = kValues / kGroupK;
    const uint32_t group = groups_.group_of(first * kRuns);
    const uint32_t bytes = (groups_.group_of((first + count) * kRuns - 1) - group + 1) * groups_.record_bytes;
    offset += (k_blocks_ - first) * block_bytes() + group * groups_.record_bytes;
    *ptx::shared_pointer<GroupWindow>(to) = GroupWindow::from(groups_, first * kRuns);
    ptx::mbarrier_expect(barrier, bytes);
    ptx::bulk_load(to + sizeof(GroupWindow), weights_ + offset, bytes, barrier, policy_);
  }

  Encoding encoding_;
  WeightGroups groups_;
  const uint8_t* weights_;  // or their tensor map
  const uint8_t* tokens_;
  uint64_t policy_;
  uint32_t token_capacity_, token_bytes_, token_pitch_, second_block_, stage_size_;
  int depth_, k_blocks_, first_box_;
};

}  // namespace megamoe::gemm
