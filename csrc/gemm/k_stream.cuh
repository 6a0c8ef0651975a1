// The bulk copies that fill one task's K stages.
#pragma once

#include "gemm/task.cuh"
#include "ptx/barrier.cuh"
#include "ptx/hints.cuh"

namespace megamoe::gemm {

// A stage gets its weights, and then or later its tokens.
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
        token_bytes_(task.num_rows * traits().token_bytes),
        token_pitch_(task.k_stage<Build>().token_bytes()),
        second_block_((Build::kMixesEncodings || traits().pairs_blocks) && task.num_blocks == 2
                          ? task.k_blocks * block_bytes()
                          : 0),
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
      tokens_ += size_t(token_capacity_) * traits().token_bytes;
      stage += token_pitch_;
    } while (--count > 0);
  }

 private:
  MEGAMOE_DEVICE BlockTraits traits() const { return Build::traits(encoding_); }
  MEGAMOE_DEVICE uint32_t block_bytes() const { return traits().weight_bytes; }

  Encoding encoding_;
  const uint8_t* weights_;
  const Fp8* tokens_;
  uint64_t policy_;
  uint32_t token_capacity_, token_bytes_, token_pitch_, second_block_, stage_size_;
  int depth_, k_blocks_;
};

}  // namespace megamoe::gemm
