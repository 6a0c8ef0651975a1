// Block-FP8 weights times FP8 tokens. Each K block's products start from zero, and are scaled as they join the sums.
// That takes a second set of registers, so a tile goes a few columns of tokens at a time.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

#ifndef X_CHUNK
#define X_CHUNK 64
#endif
#ifndef X_DOUBLE
#define X_DOUBLE 1
#endif
#ifndef X_SS
#define X_SS 0
#endif
#ifndef X_TURNS
#define X_TURNS 0
#endif

constexpr int kMaxColumns = X_CHUNK;

// One K block, from token kFirst on. Each run of columns is multiplied while add_earlier() scales the one before.
// Calls drained() once the tensor cores have finished with the stage and the weights' registers.
template <int kFirst, int kWidth, class AddEarlier, class Drained>
MEGAMOE_DEVICE void multiply_columns(const BlockFp8Fragment& weights, uint32_t tokens, PlainSums<kWidth>& sums,
                                     AddEarlier add_earlier, Drained drained) {
  constexpr int kLeft = kWidth - kFirst, kRuns = ceil_div(kLeft, kMaxColumns);
  constexpr int kColumns = tile_width(ceil_div(kLeft, kRuns));
  float products[kColumns / 2];
  if constexpr (kFirst > 0 && !X_DOUBLE) {
    ptx::wgmma_wait<0>();
    add_earlier();
  }
  if constexpr (X_TURNS && kWidth > 128 && (kFirst == 0 || !X_DOUBLE)) ptx::barrier_sync(6 + (threadIdx.x >> 7), 256);
  ptx::wgmma_fence();
  if constexpr (X_SS && kWidth > 128) {
    const uint32_t a = weights.steps[0][0];
    ptx::wgmma_ss_afresh<kColumns>(products, ptx::swizzled_descriptor(a, 0), ptx::swizzled_descriptor(tokens, kFirst * kBlockK));
#pragma unroll
    for (int step = 1; step < kSteps; ++step)
      ptx::wgmma_ss<kColumns>(products, ptx::swizzled_descriptor(a, step * kStepK), ptx::swizzled_descriptor(tokens, kFirst * kBlockK + step * kStepK));
  } else {
  ptx::wgmma_afresh<kColumns>(products, weights.steps[0], ptx::swizzled_descriptor(tokens, kFirst * kBlockK));
#pragma unroll
  for (int step = 1; step < kSteps; ++step)
    ptx::wgmma<kColumns>(products, weights.steps[step], ptx::swizzled_descriptor(tokens, kFirst * kBlockK + step * kStepK));
  }
  ptx::wgmma_commit();
  if constexpr (X_TURNS && kWidth > 128 && (kRuns == 1 || !X_DOUBLE)) asm volatile("bar.arrive %0, 256;" ::"r"(7 - (threadIdx.x >> 7)) : "memory");
  if constexpr (kFirst > 0 && X_DOUBLE) {
    ptx::wgmma_wait<1>();
    add_earlier();
  }

  const auto add = [&, scale = weights.scale]() MEGAMOE_INLINED {
#pragma unroll
    for (float& product : products) ptx::pin(product);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = sums.values[kFirst / 2 + i];
      sum = add_k_block(sum, products[i], scale);
      ptx::pin(sum);
    }
  };
  if constexpr (kRuns > 1) {
    multiply_columns<kFirst + kColumns>(weights, tokens, sums, add, drained);
  } else {
    ptx::wgmma_wait<0>();
    drained();
    add();
  }
}

template <int kWidth, class Started>
MEGAMOE_DEVICE void multiply_block_fp8(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                       PlainSums<kWidth>& sums, Started started) {
  constexpr KStage kStage{kWidth, 1, Encoding::kBlockFp8};
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth(), kBlocksAt = kStage.block_at(0);
  constexpr uint32_t kTokenBytes = kStage.token_bytes();
  uint32_t level = 0;
  BlockFp8Fragment weights;
  const auto load = [&] {
    if (level == 0) pipeline.loaded().await(cursor.count);
    if constexpr (X_SS && kWidth > 128) {
      weights.steps[0][0] = cursor.address + kBlocksAt + self.group * kSlabRows * kBlockK;
      weights.scale = ptx::load_shared<float>(cursor.address + kBlocksAt + Fp8Block::scale_at(self.group * kSlabRows + self.thread / 32 * 16));
    } else
    weights = BlockFp8Fragment::load(cursor.address + kBlocksAt + level * Fp8Block::kBytes, self);
  };

  cursor.fit(pipeline, kStageBytes);
  load();
  started();
  if constexpr (X_TURNS && kWidth > 128) if (self.group == 1) asm volatile("bar.arrive 6, 256;" ::: "memory");
  // The next weights travel while the last products are added. The last K block's are loaded twice, which saves a branch.
#pragma unroll 1
  do {
    multiply_columns<0>(weights, cursor.address + level * kTokenBytes, sums, [] {}, [&] {
      const bool is_last = --k_blocks == 0, moves_on = !is_last && level == kDepth - 1;
      ptx::mbarrier_arrive_if(moves_on, pipeline.consumed().at(cursor.count));
      StageCursor next = cursor;
      next.step(kStageBytes);
      next.fit(pipeline, kStageBytes);
      if (moves_on) cursor = next;
      level = kDepth == 1 || moves_on || is_last ? 0 : level + 1;
      load();
    });
  } while (k_blocks > 0);
  if constexpr (X_TURNS && kWidth > 128) if (self.group == 0) ptx::barrier_sync(6, 256);
  pipeline.consumed().arrive(cursor.count);
  cursor.step(kStageBytes);
}

}  // namespace megamoe::sm90
