// The portable main loop, on FP16 mma.sync. gemm/build.cuh describes the members.
//
// Only sm_120 has the FP8 form of the instruction in hardware, so every GPU converts its operands, and runs the same
// code. Those conversions set the pace. The sums are true FP32, and need no carry.
#pragma once

#include "formats/concepts.h"
#include "gemm/pipeline.cuh"
#include "ptx/mma.cuh"

namespace megamoe::portable {

using namespace gemm;
using ptx::HalfQuad;

// A warp's 16 weight rows from each of kSlabs slabs of one K block, converted once for all the tile's tokens.
template <class Format, int kSlabs>
class WarpWeights {
  static constexpr bool kIsScaled = Format::kScalesEachKBlock;
  static_assert(kSlabs == 1 || !kIsScaled);

 public:
  // With one slab the warpgroups share the block, and with two each has its own.
  MEGAMOE_DEVICE WarpWeights(uint32_t block, MathThread self) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto fragment = Format::Fragment::load(block, kSlabs == 1 ? self.group : slab, self.thread);
      if constexpr (kIsScaled) scale_ = Format::Fragment::load_scale(block, self.group, self.thread);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t codes[4];
        fragment.expand(step, codes);
        convert(slab, step, codes);
      }
    }
  }

  // Adds the products with the eight tokens from `token` on. `line` is this lane's chunk, among the first four of one.
  template <int kWidth>
  MEGAMOE_DEVICE void multiply(uint32_t line, int token, Accumulator<kWidth> (&accumulators)[kSlabs]) const {
    float products[kSlabs][4];
    const auto for_each_sum = [&](auto run) {
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) run(accumulators[i / 4].values[token / 2 + i % 4], products[i / 4][i % 4]);
    };
    for_each_sum([](float sum, float& product) { product = kIsScaled ? 0 : sum; });
#pragma unroll
    for (int first = 0; first < kChunksPerBlock; first += 4) {
      uint32_t codes[4];
      ptx::load_matrices((line ^ first * kChunkBytes) + token * kBlockK, codes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto tokens = HalfQuad::of(codes[i]);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          ptx::mma(products[slab], chunks_[slab][first + i][0], chunks_[slab][first + i][1], tokens);
      }
    }
    for_each_sum([&](float& sum, float product) { sum = kIsScaled ? add_k_block(sum, product, scale_) : product; });
  }

 private:
  MEGAMOE_DEVICE void convert(int slab, int step, const uint32_t (&codes)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks_[slab][2 * step + i / 2][i % 2] = HalfQuad::of(codes[i]);
  }

  HalfQuad chunks_[kSlabs][kChunksPerBlock][2];  // of the upper row, and of the lower
  float scale_ = 1;
};

struct MainLoop {
  static constexpr int kTileRows = kLeastTileRows;
  static constexpr bool kPrefetchesCode = false;
  static constexpr uint32_t kMostStageBytes = 45 * 1024;  // Two fit sm_120, unless a layer has very many experts.
  // A stage is released before the next is waited for, so one is enough, though slow.
  static constexpr uint32_t kLeastRingBytes = kMostStageBytes;
  static_assert(OutputStage{kTileRows, 1}.size() <= kLeastRingBytes);
  static constexpr uint32_t kLeastSharedBytes = 99 * 1024;  // all that sm_120 has

  MEGAMOE_DEVICE static uint32_t shared_bytes() { return ptx::dynamic_shared_bytes(); }

  // A pair halves the conversions of tokens, which pays early.
  static constexpr Pairing kPairing{12, 64};

  // Every warp keeps the registers that it starts with.
  MEGAMOE_DEVICE static void take_math_registers() {}
  MEGAMOE_DEVICE static void take_helper_registers() {}

  template <class Format, class Started, class Finish>
  MEGAMOE_DEVICE static void multiply(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                      Started started, Finish finish) {
    with_tile_shape<MainLoop, Format>(task.width(), task.num_blocks, [&](auto width, auto slabs) MEGAMOE_INLINED {
      constexpr KStage kStage{width.value, slabs.value, BlockTraits::of<Format>(), kMostStageBytes};
      constexpr int kDepth = kStage.depth();
      Accumulator<width.value> accumulators[slabs.value];
      const MathThread own =
          self.rematerialized();  // Or every width's addresses would be kept through the whole kernel.
#pragma unroll 1
      for (int first = 0; first < task.k_blocks; first += kDepth, cursor.step(kStage.size())) {
        cursor.fit(pipeline, kStage.size());
        pipeline.loaded().await(cursor.count);
        if (first == 0) started();
        const int depth = lesser(kDepth, task.k_blocks - first);
        // The last eight tokens are left out where they are all padding.
        if (width.value > 16 && width.value <= 48 && task.num_rows <= width.value - 8) {
          add_stage<Format, width.value - 8>(cursor.address, depth, own, accumulators);
        } else {
          add_stage<Format, width.value>(cursor.address, depth, own, accumulators);
        }
        pipeline.consumed().arrive(cursor.count);
      }
      finish(width, accumulators);
    });
  }

 private:
  template <class Format, int kTokens, int kWidth, int kSlabs>
  MEGAMOE_DEVICE static void add_stage(uint32_t stage, int depth, MathThread self,
                                       Accumulator<kWidth> (&accumulators)[kSlabs]) {
    constexpr KStage kStage{kWidth, kSlabs, BlockTraits::of<Format>(), kMostStageBytes};
    uint32_t line = stage + self.thread % 8 * kBlockK + swizzled_chunk(self.thread, self.thread / 8 % 4);
    uint32_t block = stage + kStage.block_at(kSlabs == 1 ? 0 : self.group);
#pragma unroll 1
    for (; depth > 0; --depth, line += kStage.token_bytes(), block += kStage.block_bytes()) {
      const WarpWeights<Format, kSlabs> weights(block, self);
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) weights.multiply(line, token, accumulators);
    }
  }
};

}  // namespace megamoe::portable
