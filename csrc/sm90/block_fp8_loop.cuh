// Block-FP8 weights times FP8 tokens. Each K block's products start from zero, and are scaled as they join the sums,
// while the other warpgroup has the tensor cores. That takes a second set of registers, so a wide tile goes in halves.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

constexpr int kMaxUndividedWidth = 128;

// One K block. Calls drained() once nothing more is read from shared memory.
template <int kWidth, int kProducts, class Drained>
MEGAMOE_DEVICE void add_fp8_block(uint32_t block, uint32_t tokens, MathThread self, Accumulator<kWidth>& sums,
                                  float (&products)[kProducts], Drained drained) {
  constexpr int kColumns = 2 * kProducts, kRuns = kWidth / kColumns;
  // Weights are quicker read from shared memory, but there they need an alignment that a deep stage lacks.
  constexpr bool kFromShared = kRuns > 1;
  static_assert(!kFromShared || KStage{kWidth, 1, Encoding::kBlockFp8}.depth() == 1);
  const uint32_t slab = block + self.group * kSlabRows * kBlockK;
  const float scale = BlockFp8Fragment::load_scale(block, self);
  const auto weights = kFromShared ? BlockFp8Fragment() : BlockFp8Fragment::load(block, self);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b = ptx::swizzled_descriptor(tokens, run * kColumns * kBlockK + step * kStepK);
      if constexpr (kFromShared) {
        ptx::wgmma<kColumns>(products, ptx::swizzled_descriptor(slab, step * kStepK), b, step > 0);
      } else {
        ptx::wgmma<kColumns>(products, weights.steps[step], b, step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    if (run == kRuns - 1) drained();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = sums.values[run * kColumns / 2 + i];
      ptx::pin(products[i]);
      sum = add_k_block(sum, products[i], scale);
      ptx::pin(sum);
    }
  }
}

template <int kWidth, class Started>
MEGAMOE_DEVICE void multiply_block_fp8(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                       Accumulator<kWidth>& sums, Started started) {
  constexpr KStage kStage{kWidth, 1, Encoding::kBlockFp8};
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth(), kBlocksAt = kStage.block_at(0);
  constexpr uint32_t kTokenBytes = kStage.token_bytes();
  // One array for every run: given one each, ptxas places them apart, and spills.
  float products[kWidth > kMaxUndividedWidth ? kWidth / 4 : kWidth / 2] = {};
  const auto await_stage = [&] {
    cursor.fit(pipeline, kStageBytes);
    pipeline.loaded().await(cursor.count);
  };
  await_stage();
  started();
#pragma unroll 1
  for (uint32_t level = 0;;) {
    const bool ends_stage = --k_blocks == 0 || level == kDepth - 1;
    add_fp8_block(cursor.address + kBlocksAt + level * Fp8Block::kBytes, cursor.address + level * kTokenBytes, self,
                  sums, products, [&] { ptx::mbarrier_arrive_if(ends_stage, pipeline.consumed().at(cursor.count)); });
    level = kDepth == 1 || ends_stage ? 0 : level + 1;
    if (level > 0) continue;
    cursor.step(kStageBytes);
    if (k_blocks == 0) break;
    await_stage();
  }
}

}  // namespace megamoe::sm90
