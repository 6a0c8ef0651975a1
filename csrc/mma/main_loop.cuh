// The portable main loop, on FP16 mma.sync. gemm/build.cuh describes the members.
//
// Only sm_120 has the FP8 form of the instruction in hardware, so every GPU converts its operands, and runs the same
// code. The sums are true FP32, and need no carry.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/mma.cuh"

namespace megamoe::mma {

using namespace gemm;
#ifndef X_STAGE
#define X_STAGE 32
#endif
#ifndef X_UNROLL
#define X_UNROLL 2
#endif
#ifndef X_DIRECT
#define X_DIRECT 1
#endif
using ptx::HalfQuad;

// A warp's 16 weight rows of one K block, converted once for all the tile's tokens.
template <Encoding kEncoding>
class WarpWeights {
 public:
  MEGAMOE_DEVICE WarpWeights(uint32_t block, MathThread self) {
    if constexpr (kEncoding == Encoding::kMxfp4) {
      const auto fragment = Mxfp4Fragment::load<X_DIRECT>(block + self.group * kSlabBytes, self.thread);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t codes[4];
        fragment.expand(step, codes);
        convert(step, codes);
      }
    } else {
      const auto fragment = BlockFp8Fragment::load(block, self);
      scale_ = BlockFp8Fragment::load_scale(block, self);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) convert(step, fragment.steps[step]);
    }
  }

  // Adds the products with eight tokens. `line` is this lane's chunk, among the first four of one of theirs.
  MEGAMOE_DEVICE void multiply(uint32_t line, float* sums) const {
    constexpr bool kScaled = kEncoding == Encoding::kBlockFp8;
    float products[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) products[i] = kScaled ? 0 : sums[i];
#pragma unroll
    for (int first = 0; first < kChunksPerBlock; first += 4) {
      uint32_t codes[4];
      ptx::load_matrices(line ^ first * kChunkBytes, codes);
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::mma(products, chunks_[first + i][0], chunks_[first + i][1], HalfQuad::of(codes[i]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = kScaled ? add_k_block(sums[i], products[i], scale_) : products[i];
  }

 private:
  MEGAMOE_DEVICE void convert(int step, const uint32_t (&codes)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks_[2 * step + i / 2][i % 2] = X_DIRECT && kEncoding == Encoding::kMxfp4 ? HalfQuad::of_upper_bytes(codes[i]) : HalfQuad::of(codes[i]);
  }

  HalfQuad chunks_[kChunksPerBlock][2];  // of the upper row, and of the lower
  float scale_ = 1;
};

struct MainLoop {
  static constexpr int kTileRows = kLeastTileRows;
  static constexpr bool kRehearses = false;
  static constexpr uint32_t kMostStageBytes = X_STAGE * 1024;  // Three fit sm_120.
  // A stage is released before the next is waited for, so one is enough, though slow.
  static constexpr uint32_t kLeastRingBytes = KStage::kMostBytes;
  static_assert(OutputStage{kTileRows, 1}.size() <= kLeastRingBytes);
  static constexpr uint32_t kLeastSharedBytes = 99 * 1024;  // all that sm_120 has

  MEGAMOE_DEVICE static uint32_t shared_bytes() { return ptx::dynamic_shared_bytes(); }
  MEGAMOE_INLINE static constexpr bool can_pair(Encoding, int) { return false; }

  // Every warp keeps the registers that it starts with.
  MEGAMOE_DEVICE static void take_math_registers() {}
  MEGAMOE_DEVICE static void take_helper_registers() {}

  template <Encoding kEncoding, class Started, class Finish>
  MEGAMOE_DEVICE static void multiply(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                      Started started, Finish finish) {
    with_width<kTileRows>(task.width(), [&](auto width) MEGAMOE_INLINED {
      constexpr KStage kStage{width.value, 1, kEncoding, kMostStageBytes};
      constexpr int kDepth = kStage.depth();
      PlainSums<width.value> sums[1];
      const MathThread own = self.afresh();  // Or every width's addresses would be kept through the whole kernel.
#pragma unroll 1
      for (int first = 0; first < task.k_blocks; first += kDepth, cursor.step(kStage.size())) {
        cursor.fit(pipeline, kStage.size());
        pipeline.loaded().await(cursor.count);
        if (first == 0) started();
        const int depth = lesser(kDepth, task.k_blocks - first);
        // Conversions set the pace, so the last eight tokens are left out where they are all padding.
        if (width.value > 8 && width.value <= 48 && task.num_rows <= width.value - 8) {
          add_stage<kEncoding, width.value - 8>(cursor.address, depth, own, sums[0]);
        } else {
          add_stage<kEncoding, width.value>(cursor.address, depth, own, sums[0]);
        }
        pipeline.consumed().arrive(cursor.count);
      }
      finish(width, sums);
    });
  }

 private:
  template <Encoding kEncoding, int kTokens, int kWidth>
  MEGAMOE_DEVICE static void add_stage(uint32_t stage, int depth, MathThread self, PlainSums<kWidth>& sums) {
    constexpr KStage kStage{kWidth, 1, kEncoding, kMostStageBytes};
    const uint32_t line = stage + self.thread % 8 * kBlockK + swizzled_chunk(self.thread, self.thread / 8 % 4);
    const auto add = [&](int level) MEGAMOE_INLINED {
      const WarpWeights<kEncoding> weights(stage + kStage.block_at(0) + level * kStage.block_bytes(), self);
#pragma unroll
      for (int token = 0; token < kTokens; token += 8)
        weights.multiply(line + level * kStage.token_bytes() + token * kBlockK, sums.values + token / 2);
    };
    // Unrolled, one K block's weights are converted while the last one's are multiplied.
    if (X_UNROLL > 1 && kStage.depth() > 1 && depth == kStage.depth()) {
#pragma unroll
      for (int level = 0; level < kStage.depth(); ++level) add(level);
    } else {
#pragma unroll 1
      for (int level = 0; level < depth; ++level) add(level);
    }
  }
};

}  // namespace megamoe::mma
