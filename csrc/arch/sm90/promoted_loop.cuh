// The loop for encodings with a scale each K block. Its products start from zero, and are scaled as they join the sums,
// while the other warpgroup has the tensor cores. That takes a second set of registers, so a wide tile goes in halves.
#pragma once

#include "formats/concepts.h"
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

constexpr int kMaxUndividedWidth = 128;

// One K block. Calls drained() once nothing more is read from shared memory.
template <class Format, int kWidth, int kProducts, class Drained>
MEGAMOE_DEVICE void add_scaled_block(uint32_t block, uint32_t tokens, MathThread self, Accumulator<kWidth>& accumulator,
                                     float (&products)[kProducts], Drained drained) {
  using Fragment = typename Format::Fragment;
  constexpr int kColumns = 2 * kProducts, kRuns = kWidth / kColumns;
  // Weights are quicker read from shared memory, but there they need an alignment that a deep stage lacks.
  constexpr bool kFromShared = Format::kHasOperandLayout && kRuns > 1;
  static_assert(!kFromShared || KStage{kWidth, 1, BlockTraits::of<Format>()}.depth() == 1);
  const uint32_t slab = block + self.group * kSlabRows * kBlockK;
  const float scale = Fragment::load_scale(block, self.group, self.thread);
  const auto weights = kFromShared ? Fragment() : Fragment::load(block, self.group, self.thread);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b = ptx::swizzled_descriptor(tokens, run * kColumns * kBlockK + step * kStepK);
      if constexpr (kFromShared) {
        ptx::wgmma<kColumns>(products, ptx::swizzled_descriptor(slab, step * kStepK), b, step > 0);
      } else {
        uint32_t a[4];
        weights.expand(step, a);
        ptx::wgmma<kColumns>(products, a, b, step > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    if (run == kRuns - 1) drained();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = accumulator.values[run * kColumns / 2 + i];
      ptx::pin(products[i]);
      sum = add_k_block(sum, products[i], scale);
      ptx::pin(sum);
    }
  }
}

template <class Format, int kWidth, class Started>
MEGAMOE_DEVICE void multiply_promoted(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                      Accumulator<kWidth>& accumulator, Started started) {
  constexpr KStage kStage{kWidth, 1, BlockTraits::of<Format>()};
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth(), kBlocksAt = kStage.block_at(0);
  constexpr uint32_t kTokenBytes = kStage.token_bytes();
  static_assert(kStageBytes <= KStage::kMostBytes);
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
    add_scaled_block<Format>(cursor.address + kBlocksAt + level * Format::kBlockBytes,
                             cursor.address + level * kTokenBytes, self, accumulator, products,
                             [&] { ptx::mbarrier_arrive_if(ends_stage, pipeline.consumed().at(cursor.count)); });
    level = kDepth == 1 || ends_stage ? 0 : level + 1;
    if (level > 0) continue;
    cursor.step(kStageBytes);
    if (k_blocks == 0) break;
    await_stage();
  }
}

}  // namespace megamoe::sm90
