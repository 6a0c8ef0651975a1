// The block's shape, and the tile shapes that the main loop is built for.
#pragma once

#include "core/schedule.h"
#include "device/memory_model.cuh"

namespace megamoe::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kMathGroups = 2;
constexpr int kMathThreads = kMathGroups * kWarpgroupThreads;
constexpr int kMathWarps = kMathThreads / kWarpThreads;
constexpr int kBlockThreads = kMathThreads + kWarpgroupThreads;  // and one warpgroup of helpers
static_assert(kSlabThreads == kWarpgroupThreads && kSlabsPerBlock == kMathGroups);

constexpr int kMathRegisters = 224;
constexpr int kHelperRegisters = 56;
static_assert(kMathThreads * kMathRegisters + kWarpgroupThreads * kHelperRegisters <= 168 * kBlockThreads,
              "the roles share the 168 registers a thread that the block starts with");

constexpr int kSharedBytes = 227 * 1024;

// K blocks between two carries of the sum. Changing it changes every result's bits.
constexpr int kCarryPeriod = 8;

// Up to this width the latency of a K block, not the tensor cores, sets the pace, so the main loop
// overlaps all the K blocks of a stage.
constexpr int kMaxUnrolledWidth = 32;

// Barrier 0 is __syncthreads() and 1 is the Crew's.
constexpr int kHelperBarrier = 2;
constexpr int kPlannerBarrier = 3;
constexpr int kFirstGroupBarrier = 4;

// The wgmma N for a tile.
MEGAMOE_INLINE constexpr int tile_width(int num_rows) {
  return num_rows <= 8 ? 8 : round_up<uint32_t>(num_rows, kTileStep);
}

MEGAMOE_INLINE constexpr bool can_pair(int width) { return width >= kMinPairedRows && width <= kMaxPairedRows; }

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls run(Constant<width>, Constant<num_blocks>), by a binary search over steps of width.
template <int kLow = 0, int kHigh = kMaxTileRows / kTileStep, class Run>
MEGAMOE_DEVICE void with_tile_shape(int width, int num_blocks, const Run& run) {
  if constexpr (kLow < kHigh) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    // Written this way round, the narrowest tile is reached without a jump to cold code.
    if (width > kMiddle * kTileStep + 8) return with_tile_shape<kMiddle + 1, kHigh>(width, num_blocks, run);
    with_tile_shape<kLow, kMiddle>(width, num_blocks, run);
  } else {
    constexpr int kWidth = tile_width(kLow * kTileStep);
    if constexpr (can_pair(kWidth))
      if (num_blocks == 2) return run(Constant<kWidth>(), Constant<2>());
    run(Constant<kWidth>(), Constant<1>());
  }
}

}  // namespace megamoe::sm90
