// The portable main loop, on 16-bit mma.sync. gemm/build.cuh describes the members.
//
// Only sm_120 has the FP8 form of the instruction in hardware, so every GPU converts FP8 operands to FP16, and runs
// the same code. Those conversions set the pace. The sums are true FP32, and need no carry.
#pragma once

#include "arch/portable/warp_weights.cuh"
#include "gemm/pipeline.cuh"

namespace megamoe::portable {

struct MainLoop {
  static constexpr int kTileRows = kLeastTileRows;
  static constexpr bool kPrefetchesCode = false;
  static constexpr uint32_t kMostStageBytes = 45 * 1024;  // Two fit sm_120, unless a layer has very many experts.
  // A stage is released before the next is waited for, so one is enough, though slow.
  static constexpr uint32_t kLeastRingBytes = kMostStageBytes;
  static_assert(OutputStage{kTileRows, 1}.size() <= kLeastRingBytes);
  static constexpr uint32_t kLeastSharedBytes = 99 * 1024;  // all that sm_120 has
  static constexpr uint32_t kSpareSharedBytes = 0;

  MEGAMOE_DEVICE static uint32_t shared_bytes() { return ptx::dynamic_shared_bytes(); }

  // A pair halves the conversions of tokens, which pays early.
  template <class Tokens>
  static constexpr Pairing kPairing{12, 64};

  // Every warp keeps the registers that it starts with.
  MEGAMOE_DEVICE static void take_math_registers() {}
  MEGAMOE_DEVICE static void take_helper_registers() {}

  template <class Format, class Started, class Finish>
  MEGAMOE_DEVICE static void multiply(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                      Started started, Finish finish) {
    with_tile_shape<MainLoop, Format>(task.num_rows, task.num_blocks, [&](auto width, auto slabs) MEGAMOE_INLINED {
      constexpr KStage kStage{width.value, slabs.value, Format::traits(), kMostStageBytes};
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
        if (Format::traits().is_tuned && width.value > 16 && width.value <= 48 && task.num_rows <= width.value - 8) {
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
    constexpr KStage kStage{kWidth, kSlabs, Format::traits(), kMostStageBytes};
    uint32_t line = stage + self.thread % 8 * kLineBytes + swizzled_chunk(self.thread, self.thread / 8 % 4);
    uint32_t block = stage + kStage.block_at(kSlabs == 1 ? 0 : self.group);
    const uint32_t window = stage + kStage.window_at(kSlabs == 1 ? 0 : self.group);
#pragma unroll 1
    for (int level = 0; level < depth; ++level, line += kStage.token_bytes(), block += Format::kBlockBytes) {
      WarpWeights<typename Format::Tokens::Code, kSlabs, Format::kScaling != Scaling::kNone> weights;
      // With one slab the warpgroups share the block, and with two each has its own.
      const auto load = [&](int slab) {
        return load_fragment<Format>(block, kSlabs == 1 ? self.group : slab, self.thread, window, level);
      };
      const auto expand = [&](int slab, const auto& fragment) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          uint32_t a[4];
          fragment.expand(step, a);
          weights.set(slab, step, a);
        }
      };
      const auto multiply = [&] {
#pragma unroll
        for (int token = 0; token < kTokens; token += 8) weights.multiply(line, token, accumulators);
      };

      if constexpr (Format::kScaling == Scaling::kEachPass) {
        auto fragment = load(0);
#pragma unroll 1
        do {
          weights.scales = fragment.next_pass();
          expand(0, fragment);
          multiply();
        } while (__any_sync(kWholeWarp, fragment.has_passes_left()));
      } else {
        if constexpr (Format::kScaling == Scaling::kEachBlock)
          weights.scales.x = weights.scales.y = Format::Fragment::load_scale(block, self.group, self.thread);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) expand(slab, load(slab));
        multiply();
      }
    }
  }
};

}  // namespace megamoe::portable
