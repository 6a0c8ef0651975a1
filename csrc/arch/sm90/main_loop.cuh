// Hopper's main loop, on wgmma. gemm/build.cuh describes the members.
#pragma once

#include "arch/sm90/chained_loop.cuh"
#include "arch/sm90/promoted_loop.cuh"
#include "formats/operand_block.h"

namespace megamoe::sm90 {

struct MainLoop {
  static constexpr int kTileRows = kMaxTileRows;
  static constexpr bool kPrefetchesCode = true;
  static constexpr uint32_t kMostStageBytes = KStage::kMostBytes;
  static constexpr int kMostPairedRows = 176;  // With more, ptxas serializes wgmma for want of registers.
  // A K stage is released during the next, so two must fit wherever the first one lies.
  static constexpr uint32_t kLeastRingBytes = 3 * (kMostPairedRows * kLineBytes + 2 * OperandBlock::kBytes);
  static_assert(kLeastRingBytes >= 3 * kMostStageBytes);
  static constexpr uint32_t kLeastSharedBytes = kMostSharedBytes;
  static constexpr uint32_t kSpareSharedBytes = 8 * 1024;

  MEGAMOE_DEVICE static uint32_t shared_bytes() { return kMostSharedBytes; }

  // A pair halves the traffic in tokens, which always pays when they are BF16. Those need no registers for a carry.
  template <class Tokens>
  static constexpr Pairing kPairing =
      sizeof(typename Tokens::Code) == 1
          ? Pairing{}
          : Pairing{.least_rows = 1, .most_rows = kMostPairedRows, .least_quarter_waves = 11, .cuts_tiles = true};

  static constexpr int kMathRegisters = 224, kHelperRegisters = 56;
  static_assert(kMathThreads * kMathRegisters + kWarpgroupThreads * kHelperRegisters <= 168 * kBlockThreads,
                "the roles share the 168 registers a thread that the block starts with");
  MEGAMOE_DEVICE static void take_math_registers() { ptx::grow_registers<kMathRegisters>(); }
  MEGAMOE_DEVICE static void take_helper_registers() { ptx::shrink_registers<kHelperRegisters>(); }

  template <class Format, class Started, class Finish>
  MEGAMOE_DEVICE static void multiply(const Pipeline& pipeline, StageCursor& cursor, MathThread self, const Task& task,
                                      Started started, Finish finish) {
    with_tile_shape<MainLoop, Format>(task.num_rows, task.num_blocks, [&](auto width, auto slabs) MEGAMOE_INLINED {
      if constexpr (Format::kScaling != Scaling::kNone) {
        Accumulator<width.value> accumulators[1];
        multiply_promoted<Format>(pipeline, cursor, self.rematerialized(), task.k_blocks, accumulators[0], started);
        finish(width, accumulators);
      } else {
        ChainedAccumulator<Format, width.value> accumulators[slabs.value];
        multiply_chained<Format, width.value>(pipeline, cursor, self, task.k_blocks, accumulators, started);
        finish(width, accumulators);
      }
    });
  }
};

}  // namespace megamoe::sm90
