// Block-FP8 weights times FP8 tokens. Each K block's products start from zero, and are scaled as they join the sums,
// while the other warpgroup has the tensor cores. That takes a second set of registers, so a wide tile goes in halves.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

#ifndef X_SS
#define X_SS 1
#endif
#ifndef X_TURNS
#define X_TURNS 0
#endif
#ifndef X_OPAQUE
#define X_OPAQUE 1
#endif

constexpr int kMaxWholeWidth = 128;

template <int kWidth, class Started>
MEGAMOE_DEVICE void multiply_block_fp8(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                       PlainSums<kWidth>& sums, Started started) {
  constexpr KStage kStage{kWidth, 1, Encoding::kBlockFp8};
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth(), kBlocksAt = kStage.block_at(0);
  constexpr uint32_t kTokenBytes = kStage.token_bytes();
  constexpr int kRuns = kWidth > kMaxWholeWidth ? 2 : 1, kColumns = kWidth / kRuns;
  constexpr bool kTurns = X_TURNS && kRuns > 1;

  // ptxas cannot tell that this is false, so every run's products keep the same registers. Otherwise they spill.
  const bool never = X_OPAQUE && k_blocks < 0;
  float products[kColumns / 2] = {};
  cursor.fit(pipeline, kStageBytes);
  pipeline.loaded().await(cursor.count);
  started();
  if constexpr (kTurns) if (self.group == 1) asm volatile("bar.arrive 6, 256;" ::: "memory");
#pragma unroll 1
  for (uint32_t level = 0;;) {
    const uint32_t block = cursor.address + kBlocksAt + level * Fp8Block::kBytes;
    const uint32_t tokens = cursor.address + level * kTokenBytes;
    const bool ends_stage = --k_blocks == 0 || level == kDepth - 1;
    const float scale = BlockFp8Fragment::load_scale(block, self);
    BlockFp8Fragment weights;
    if constexpr (!(X_SS && kRuns > 1)) weights = BlockFp8Fragment::load(block, self);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if constexpr (kTurns) ptx::barrier_sync(6 + self.group, 256);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint64_t b = ptx::swizzled_descriptor(tokens, run * kColumns * kBlockK + step * kStepK);
        if constexpr (X_SS && kRuns > 1) {
          ptx::wgmma<kColumns>(products, ptx::swizzled_descriptor(block + self.group * kSlabRows * kBlockK, step * kStepK), b, step > 0 || never);
        } else {
          ptx::wgmma<kColumns>(products, weights.steps[step], b, step > 0 || never);
        }
      }
      ptx::wgmma_commit();
      if constexpr (kTurns) asm volatile("bar.arrive %0, 256;" ::"r"(7 - self.group) : "memory");
      ptx::wgmma_wait<0>();
      if (run == kRuns - 1) ptx::mbarrier_arrive_if(ends_stage, pipeline.consumed().at(cursor.count));
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        float& sum = sums.values[run * kColumns / 2 + i];
        ptx::pin(products[i]);
        sum = add_k_block(sum, products[i], scale);
        ptx::pin(sum);
      }
    }
    level = kDepth == 1 || ends_stage ? 0 : level + 1;
    if (level > 0) continue;
    cursor.step(kStageBytes);
    if (k_blocks == 0) break;
    cursor.fit(pipeline, kStageBytes);
    pipeline.loaded().await(cursor.count);
  }
  if constexpr (kTurns) if (self.group == 0) ptx::barrier_sync(6, 256);
}

}  // namespace megamoe::sm90
