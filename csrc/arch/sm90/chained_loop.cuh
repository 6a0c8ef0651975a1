// The loop for encodings whose products need no scaling along K, so that each wgmma adds to the one before. Weights are
// its A operand, expanded to the tokens' type in registers. Tokens are its N dimension, so a tile pads an expert to 8
// or 16 rows.
#pragma once

#include "arch/sm90/carry.cuh"
#include "gemm/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

// BF16 wgmma sums accurately enough without a carry.
template <class Format>
constexpr bool kCarries = std::is_same_v<typename Format::Tokens::Code, Fp8>;

template <class Format, int kWidth>
using ChainedAccumulator = std::conditional_t<kCarries<Format>, CarriedAccumulator<kWidth>, Accumulator<kWidth>>;

// Up to this width the latency of a K block, not the tensor cores, sets the pace, so the loop
// overlaps all the K blocks of a stage. Small blocks leave less time for each.
template <class Format>
constexpr int kMaxUnrolledWidth = !Format::traits().has_small_blocks() ? 32
                                  : Format::traits().is_tuned          ? 224
                                                                       : 64;

// A warpgroup's work on kLevels K blocks of one stage: in each, kSlabs neighbouring slabs of four wgmma
// steps. The steps are issued in bursts, and each burst's weights are expanded while the one before runs.
template <class Format, int kWidth, int kSlabs, int kLevels>
class Multiplier {
 public:
  MEGAMOE_DEVICE explicit Multiplier(MathThread self) : self_(self) {}

  MEGAMOE_INLINE static constexpr KStage stage() { return {kWidth, kSlabs, Format::traits()}; }

  // Waits for the stage, and prepares the first burst of its K block number `level`.
  MEGAMOE_DEVICE void begin(const Pipeline& pipeline, const StageCursor& cursor, uint32_t level) {
    if (level == 0) pipeline.loaded().await(cursor.count);
    tokens_ = cursor.address + level * stage().token_bytes();
    // With one slab the warpgroups share a block, and with two each has its own.
    blocks_ = cursor.address + stage().block_at(kSlabs == 1 ? 0 : self_.group) + level * Format::kBlockBytes;
    window_ = cursor.address + stage().window_at(kSlabs == 1 ? 0 : self_.group);
    level_ = level;
    prepare(0);
  }

  // Leaves the last burst running.
  MEGAMOE_DEVICE void issue(ChainedAccumulator<Format, kWidth> (&accumulators)[kSlabs]) {
#pragma unroll
    for (int first = 0; first < kLevels * kSlabs * kSteps; first += kBurst) {
      if (first > 0) prepare(first);
      const int level = first / (kSlabs * kSteps), slab = first / kSteps % kSlabs;
      ptx::wgmma_fence();
#pragma unroll
      for (int j = 0; j < kBurst; ++j)
        ptx::wgmma<typename Format::Tokens::Code, kWidth>(
            accumulators[slab].values, a_[j],
            ptx::swizzled_descriptor(tokens_, level * stage().token_bytes() + (first + j) % kSteps * kStepBytes));
      ptx::wgmma_commit();
      if (first > 0) ptx::wgmma_wait<1>();
    }
  }

 private:
  // As long as the registers allow: two bursts of A operands are live at once.
  static constexpr int kBurst = kWidth * kSlabs > (kCarries<Format> ? 224 : 320) ? 1
                                : kLevels > 1 || (kSlabs == 2 && kWidth <= 96)   ? 4
                                                                                 : 2;

  MEGAMOE_DEVICE void prepare(int first) {
    const int level = first / (kSlabs * kSteps), slab = first / kSteps % kSlabs;
    if (first % kSteps == 0 && level == 0) {
#pragma unroll
      for (int i = 0; i < kLevels; ++i)
        fragments_[i][slab] = load_fragment<Format>(blocks_ + i * Format::kBlockBytes, kSlabs == 1 ? self_.group : slab,
                                                    self_.thread, window_, level_ + i);
    }
#pragma unroll
    for (int j = 0; j < kBurst; ++j) {
      fragments_[level][slab].expand((first + j) % kSteps, a_[j]);
#pragma unroll
      for (uint32_t& word : a_[j]) ptx::pin(word);
    }
  }

  MathThread self_;
  uint32_t tokens_, blocks_, window_, level_;
  typename Format::Fragment fragments_[kLevels][kSlabs];
  uint32_t a_[kBurst][4];
};

// Adds up `k_blocks` from the cursor's stage on, kLevels at a time, which must divide them and a stage's depth.
// Calls started() when the first has arrived.
template <class Format, int kWidth, int kLevels, int kSlabs, class Started>
MEGAMOE_DEVICE void add_k_blocks(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                 ChainedAccumulator<Format, kWidth> (&accumulators)[kSlabs], Started started) {
  constexpr KStage kStage = Multiplier<Format, kWidth, kSlabs, kLevels>::stage();
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth();
  static_assert(!kCarries<Format> || kCarryPeriod % kLevels == 0);
  Multiplier<Format, kWidth, kSlabs, kLevels> multiplier(self);
  auto pin_accumulators = [&] {
#pragma unroll
    for (auto& accumulator : accumulators) accumulator.pin();
  };

  cursor.fit(pipeline, kStageBytes);
  multiplier.begin(pipeline, cursor, 0);
  started();
  // No wgmma may be in flight at the top of a loop: ptxas would hold its A registers through the
  // whole kernel, for every width, and then spill or serialize. The last K block is begun twice, so
  // that there is no early exit for the compiler to rotate the loop around.
  int remaining = k_blocks / kLevels;
  uint32_t level = 0;
  while (true) {
    int in_period = kCarries<Format> ? lesser(remaining, kCarryPeriod / kLevels) : remaining;
    pin_accumulators();
#pragma unroll 1
    do {
      multiplier.issue(accumulators);
      const uint32_t running = cursor.count;
      StageCursor next = cursor;
      next.step(kStageBytes);
      next.fit(pipeline, kStageBytes);
      const bool is_last = --remaining == 0, ends_stage = kDepth == kLevels || level == kDepth - kLevels || is_last;
      level = ends_stage ? 0 : level + kLevels;
      if (ends_stage && !is_last) cursor = next;
      multiplier.begin(pipeline, cursor, level);
      ptx::wgmma_wait<0>();
      ptx::mbarrier_arrive_if(ends_stage, pipeline.consumed().at(running));
    } while (--in_period > 0);
    pin_accumulators();
    if (!kCarries<Format> || remaining == 0) break;
    if constexpr (kCarries<Format>) {
#pragma unroll
      for (auto& accumulator : accumulators) accumulator.carry();
    }
  }
  cursor.step(kStageBytes);
}

template <class Format, int kWidth, int kSlabs, class Started>
MEGAMOE_DEVICE void multiply_chained(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                     ChainedAccumulator<Format, kWidth> (&accumulators)[kSlabs], Started started) {
  if constexpr (kWidth * kSlabs > kMaxUnrolledWidth<Format>) {
    add_k_blocks<Format, kWidth, 1>(pipeline, cursor, self.rematerialized(), k_blocks, accumulators, started);
  } else {
    // Whole stages, and then the K blocks of a short last one in turn.
    constexpr uint32_t kDepth = KStage{kWidth, kSlabs, Format::traits()}.depth();
    const int rest = k_blocks % kDepth, whole = k_blocks - rest;
    if (whole > 0)
      add_k_blocks<Format, kWidth, kDepth>(pipeline, cursor, self.rematerialized(), whole, accumulators, started);
    if (rest == 0) return;
    if constexpr (kCarries<Format>)
      if (whole > 0 && whole % kCarryPeriod == 0) accumulators[0].carry();
    add_k_blocks<Format, kWidth, 1>(pipeline, cursor, self.rematerialized(), rest, accumulators, [&] {
      if (whole == 0) started();
    });
  }
}

}  // namespace megamoe::sm90
