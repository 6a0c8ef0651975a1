// The loop for encodings with a scale each K block. Its products start from zero, and are scaled as they join the sums,
// while the other warpgroup has the tensor cores. That takes a second set of registers, so a wide tile goes in parts.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

constexpr int kMaxUndividedWidth = 128;

// Passes keep their weights in registers, so their runs are shorter. The last may go on past the tile's tokens, into
// the stage's weights, and those products are dropped. The number of runs keeps those few.
MEGAMOE_INLINE constexpr int columns_of_a_run(int width, Scaling scaling) {
  if (width <= kMaxUndividedWidth) return width;
  if (scaling == Scaling::kEachBlock) return width / 2;
  return round_up(ceil_div(width, width == 160 ? 2 : width < kMaxTileRows ? 3 : 4), kTileStep);
}

// One K block. Calls drained() once nothing more is read from shared memory.
template <class Format, int kWidth, int kProducts, class Drained>
  requires(Format::kScaling == Scaling::kEachBlock)
MEGAMOE_DEVICE void add_scaled_block(uint32_t block, uint32_t tokens, MathThread self, Accumulator<kWidth>& accumulator,
                                     float (&products)[kProducts], Drained drained) {
  using Fragment = typename Format::Fragment;
  constexpr int kColumns = 2 * kProducts, kRuns = kWidth / kColumns;
  // Weights are quicker read from shared memory, but there they need an alignment that a deep stage lacks.
  constexpr bool kFromShared = kRuns > 1;
  static_assert(!kFromShared || KStage{kWidth, 1, Format::traits()}.depth() == 1);
  const uint32_t slab = block + self.group * kSlabRows * kLineBytes;
  const float scale = Fragment::load_scale(block, self.group, self.thread);
  const auto weights = kFromShared ? Fragment() : Fragment::load(block, self.group, self.thread);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t b = ptx::swizzled_descriptor(tokens, run * kColumns * kLineBytes + step * kStepBytes);
      if constexpr (kFromShared) {
        ptx::wgmma<kColumns>(products, ptx::swizzled_descriptor(slab, step * kStepBytes), b, step > 0);
      } else {
        uint32_t a[4];
        weights.expand(step, a);
        ptx::wgmma<Fp8, kColumns>(products, a, b, step > 0);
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

// The same in passes, for as long as any row of the slab has a scale left.
template <class Format, int kWidth, int kProducts, class Drained>
  requires(Format::kScaling == Scaling::kEachPass)
MEGAMOE_DEVICE void add_scaled_block(uint32_t block, uint32_t tokens, MathThread self, Accumulator<kWidth>& accumulator,
                                     float (&products)[kProducts], Drained drained) {
  constexpr int kColumns = 2 * kProducts;
  auto weights = Format::Fragment::load(block, self.group, self.thread);
  bool goes_on;
#pragma unroll 1
  do {
    const float2 scales = weights.next_pass();
    goes_on = ptx::barrier_any(kFirstGroupBarrier + self.group, kWarpgroupThreads, weights.has_passes_left());
    uint32_t a[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      weights.expand(step, a[step]);
#pragma unroll
      for (uint32_t& word : a[step]) ptx::pin(word);
    }
#pragma unroll
    for (int first = 0; first < kWidth; first += kColumns) {
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::wgmma<Fp8, kColumns>(products, a[step],
                                  ptx::swizzled_descriptor(tokens, first * kLineBytes + step * kStepBytes), step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        if (first / 2 + i >= kWidth / 2) break;
        float& sum = accumulator.values[first / 2 + i];
        ptx::pin(products[i]);
        sum = add_k_block(sum, products[i], i & 2 ? scales.y : scales.x);
        ptx::pin(sum);
      }
    }
  } while (WarpTeam().first(goes_on));
  drained();
}

template <class Format, int kWidth, class Started>
MEGAMOE_DEVICE void multiply_promoted(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                      Accumulator<kWidth>& accumulator, Started started) {
  constexpr KStage kStage{kWidth, 1, Format::traits()};
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth(), kBlocksAt = kStage.block_at(0);
  constexpr uint32_t kTokenBytes = kStage.token_bytes();
  static_assert(kStageBytes <= KStage::kMostBytes);
  // One array for every run: given one each, ptxas places them apart, and spills.
  constexpr int kColumns = columns_of_a_run(kWidth, Format::kScaling);
  float products[kColumns / 2] = {};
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
