// The block's shape, and the tile shapes that a main loop is built for.
#pragma once

#include "core/schedule.h"
#include "device/memory_model.cuh"

namespace megamoe::gemm {

constexpr int kMathGroups = 2;
constexpr int kMathThreads = kMathGroups * kWarpgroupThreads;
constexpr int kMathWarps = kMathThreads / kWarpThreads;
constexpr int kBlockThreads = kMathThreads + kWarpgroupThreads;  // and one warpgroup of helpers
static_assert(kSlabThreads == kWarpgroupThreads && kSlabsPerBlock == kMathGroups);

// Barrier 0 is __syncthreads() and 1 is the ThreadGroup's.
constexpr int kHelperBarrier = 2;
constexpr int kPlannerBarrier = 3;
constexpr int kFirstGroupBarrier = 4;

// The tokens that a tile is padded to.
MEGAMOE_INLINE constexpr int tile_width(int num_rows) {
  return num_rows <= 8 ? 8 : round_up<uint32_t>(num_rows, kTileStep);
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls run(Constant<width>), by a binary search over steps of width.
template <int kHighest, int kLow = 0, int kHigh = kHighest / kTileStep, class Run>
MEGAMOE_DEVICE void with_width(int width, const Run& run) {
  if constexpr (kLow < kHigh) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    // Written this way round, the narrowest tile is reached without a jump to cold code.
    if (width > kMiddle * kTileStep + 8) return with_width<kHighest, kMiddle + 1, kHigh>(width, run);
    with_width<kHighest, kLow, kMiddle>(width, run);
  } else {
    run(Constant<tile_width(kLow * kTileStep)>());
  }
}

template <class MainLoop>
MEGAMOE_INLINE constexpr bool can_pair(bool pairs_blocks, int width) {
  constexpr Pairing kPairing = MainLoop::kPairing;
  return pairs_blocks && kPairing.suits(width);
}

// Calls run(Constant<width>, Constant<slabs of a warpgroup>).
template <class MainLoop, class Format, class Run>
MEGAMOE_DEVICE void with_tile_shape(int width, int num_blocks, const Run& run) {
  with_width<MainLoop::kTileRows>(width, [&](auto known) MEGAMOE_INLINED {
    if constexpr (can_pair<MainLoop>(Format::kPairsBlocks, known.value))
      if (num_blocks == 2) return run(known, Constant<2>());
    run(known, Constant<1>());
  });
}

struct MathThread {
  int group;   // warpgroup
  int thread;  // within it

  MEGAMOE_DEVICE static MathThread self() { return {warp_index() / 4, int(threadIdx.x % kWarpgroupThreads)}; }
  MEGAMOE_DEVICE MathThread rematerialized() const {
    return {group, int(ptx::read_thread_index() % kWarpgroupThreads)};
  }
};

// FP32 sums in mma's layout. A pair is two neighbouring tokens of one weight row.
template <int kWidth>
struct Accumulator {
  float values[kWidth / 2] = {};

  MEGAMOE_DEVICE float2 total(int pair) const { return {values[2 * pair], values[2 * pair + 1]}; }
};

}  // namespace megamoe::gemm
