// The block's shape, and the tile shapes that a main loop is built for.
#pragma once

#include "core/schedule.h"
#include "device/memory_model.cuh"
#include "formats/concepts.h"

namespace megamoe::gemm {

constexpr int kMathGroups = 2;
constexpr int kMathThreads = kMathGroups * kWarpgroupThreads;
constexpr int kMathWarps = kMathThreads / kWarpThreads;
constexpr int kBlockThreads = kMathThreads + kWarpgroupThreads;  // and one warpgroup of helpers
static_assert(kSlabThreads == kWarpgroupThreads && kSlabsPerBlock == kMathGroups);

constexpr int kBlockBarrier = 0;  // that of __syncthreads(). The ThreadGroup has 1.
constexpr int kHelperBarrier = 2;
constexpr int kPlannerBarrier = 3;
constexpr int kSetUpBarrier = 4;
constexpr int kFirstGroupBarrier = 5;

// About one SM's share of HBM. Weights requested faster than that, ahead of their tokens, would queue in front of the
// very accesses that the tokens are waiting for.
constexpr uint32_t kHbmBytesPerCycle = 14;

// What the loader asks of an encoding, which may be chosen at run time.
struct BlockTraits {
  uint32_t weight_bytes;  // of a block
  uint32_t window_bytes;  // that a stage keeps for each block, for the records of its groups
  uint32_t most_depth;
  BlockSource source;
  bool is_tuned;  // Otherwise tiles have few widths, which compiles in a quarter of the time.
  bool pairs_blocks;

  template <class Format, bool kIsTuned>
  MEGAMOE_INLINE static constexpr BlockTraits of() {
    constexpr int kValues = kValuesPerLine<typename Format::Tokens>, kMostStageK = 512;
    constexpr uint32_t kWindowBytes = sizeof(GroupWindow) + kValues / kGroupK * WeightGroups::kMostRecordBytes;
    return {.weight_bytes = Format::kBlockBytes,
            .window_bytes = Format::kSource == BlockSource::kPackedWithGroups ? kWindowBytes : 0,
            .most_depth = kMostStageK / kValues,
            .source = Format::kSource,
            .is_tuned = kIsTuned,
            .pairs_blocks = kIsTuned && Format::kPairsBlocks};
  }

  // Four bits a weight beside BF16 tokens. HBM delivers such a block so quickly that a stage's own costs show.
  MEGAMOE_INLINE constexpr bool has_small_blocks() const { return weight_bytes < 8192; }

  // The tokens that a tile is padded to.
  MEGAMOE_INLINE constexpr int tile_width(int num_rows) const {
    if (is_tuned) return num_rows <= 8 ? 8 : round_up<uint32_t>(num_rows, kTileStep);
    return num_rows <= 16 ? 16 : num_rows <= 32 ? 32 : round_up<uint32_t>(num_rows, num_rows <= 128 ? 64 : 128);
  }
};

// An encoding as one build of a kernel has it.
template <class Format, bool kIsTuned, int kMostRows>
struct BuiltFormat : Format {
  static constexpr int kTileRows = kMostRows;
  MEGAMOE_INLINE static constexpr BlockTraits traits() { return BlockTraits::of<Format, kIsTuned>(); }
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls run(Constant<width>), by a binary search over steps of width.
template <class Format, int kLow, int kHigh, class Run>
MEGAMOE_DEVICE void with_width(int width, const Run& run) {
  constexpr int kLeast = Format::traits().tile_width(kLow * kTileStep);
  if constexpr (kLeast < Format::traits().tile_width(kHigh * kTileStep)) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    // Written this way round, the narrowest tile is reached without a jump to cold code.
    if (width > kMiddle * kTileStep + 8) return with_width<Format, kMiddle + 1, kHigh>(width, run);
    with_width<Format, kLow, kMiddle>(width, run);
  } else {
    run(Constant<kLeast>());
  }
}

template <class MainLoop, class Tokens>
MEGAMOE_INLINE constexpr bool can_pair(bool pairs_blocks, int width) {
  constexpr Pairing kPairing = MainLoop::template kPairing<Tokens>;
  return pairs_blocks && kPairing.suits(width);
}

// Calls run(Constant<width>, Constant<slabs of a warpgroup>).
template <class MainLoop, class Format, class Run>
MEGAMOE_DEVICE void with_tile_shape(int num_rows, int num_blocks, const Run& run) {
  const int width = Format::traits().tile_width(num_rows);
  with_width<Format, 0, Format::kTileRows / kTileStep>(width, [&](auto known) MEGAMOE_INLINED {
    if constexpr (can_pair<MainLoop, typename Format::Tokens>(Format::traits().pairs_blocks, known.value))
      if (num_blocks == 2) return run(known, Constant<2>());
    run(known, Constant<1>());
  });
}

// `window` and `level` say where the block's groups are, for an encoding that has them.
template <class Format>
MEGAMOE_DEVICE auto load_fragment(uint32_t block, int slab, int thread, uint32_t window, int level) {
  if constexpr (Format::kSource == BlockSource::kPackedWithGroups) {
    return Format::Fragment::load(block, slab, thread, window, level);
  } else {
    return Format::Fragment::load(block, slab, thread);
  }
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

  MEGAMOE_DEVICE void pin() {
#pragma unroll
    for (float& sum : values) ptx::pin(sum);
  }
};

}  // namespace megamoe::gemm
