// The loop for encodings with one scale a row. Weights are wgmma's A operand, expanded to E4M3 in registers;
// tokens are its N dimension, so a tile pads an expert to 8 or 16 rows.
#pragma once

#include "formats/concepts.h"
#include "gemm/pipeline.cuh"
#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::sm90 {

using namespace gemm;

// K blocks between two carries of the sum. Changing it changes every result's bits.
constexpr int kCarryPeriod = 8;

// Up to this width the latency of a K block, not the tensor cores, sets the pace, so the loop
// overlaps all the K blocks of a stage.
constexpr int kMaxUnrolledWidth = 32;

// FP8 wgmma truncates each product against the running sum, which shrinks large sums. So the upper
// bits of the sum are moved aside now and then, as BF16, and only the exact remainder stays.
template <int kWidth>
struct CarriedAccumulator {
  float running[kWidth / 2] = {};
  uint32_t carried[kWidth / 4] = {};

  MEGAMOE_DEVICE float2 total(int pair) const {
    // The halves belong to two tokens: each is masked, or one token's bits would depend on the other.
    const float2 upper = ptx::from_bf16_pair(carried[pair]);
    return {running[2 * pair] + upper.x, running[2 * pair + 1] + upper.y};
  }

  MEGAMOE_DEVICE void carry() {
#pragma unroll
    for (int pair = 0; pair < kWidth / 4; ++pair) {
      const float2 sum = total(pair);
      carried[pair] = ptx::prmt(__float_as_uint(sum.x), __float_as_uint(sum.y), 0x7632);
      const float2 upper = ptx::from_bf16_pair(carried[pair]);
      running[2 * pair] = sum.x - upper.x;
      running[2 * pair + 1] = sum.y - upper.y;
    }
  }

  MEGAMOE_DEVICE void pin() {
#pragma unroll
    for (float& sum : running) ptx::pin(sum);
#pragma unroll
    for (uint32_t& pair : carried) ptx::pin(pair);
  }
};

// A warpgroup's work on kLevels K blocks of one stage: in each, kSlabs neighbouring slabs of four wgmma
// steps. The steps are issued in bursts, and each burst's weights are expanded while the one before runs.
template <class Format, int kWidth, int kSlabs, int kLevels>
class Multiplier {
 public:
  MEGAMOE_DEVICE explicit Multiplier(MathThread self) : self_(self) {}

  MEGAMOE_INLINE static constexpr KStage stage() { return {kWidth, kSlabs, BlockTraits::of<Format>()}; }

  // Waits for the stage, and prepares the first burst of its K block number `level`.
  MEGAMOE_DEVICE void begin(const Pipeline& pipeline, const StageCursor& cursor, uint32_t level) {
    if (level == 0) pipeline.loaded().await(cursor.count);
    tokens_ = cursor.address + level * stage().token_bytes();
    // With one slab the warpgroups share a block, and with two each has its own.
    blocks_ = cursor.address + stage().block_at(kSlabs == 1 ? 0 : self_.group) + level * Format::kBlockBytes;
    prepare(0);
  }

  // Leaves the last burst running.
  MEGAMOE_DEVICE void issue(CarriedAccumulator<kWidth> (&accumulators)[kSlabs]) {
#pragma unroll
    for (int first = 0; first < kLevels * kSlabs * kSteps; first += kBurst) {
      if (first > 0) prepare(first);
      const int level = first / (kSlabs * kSteps), slab = first / kSteps % kSlabs;
      ptx::wgmma_fence();
#pragma unroll
      for (int j = 0; j < kBurst; ++j)
        ptx::wgmma<kWidth>(
            accumulators[slab].running, a_[j],
            ptx::swizzled_descriptor(tokens_, level * stage().token_bytes() + (first + j) % kSteps * kStepK));
      ptx::wgmma_commit();
      if (first > 0) ptx::wgmma_wait<1>();
    }
  }

 private:
  static_assert(kLevels == 1 || kSlabs == 1);
  // As long as the registers allow: two bursts of A operands are live at once.
  static constexpr int kBurst = kWidth * kSlabs > 224 ? 1 : kLevels > 1 || (kSlabs == 2 && kWidth <= 96) ? 4 : 2;

  MEGAMOE_DEVICE void prepare(int first) {
    const int level = first / (kSlabs * kSteps), slab = first / kSteps % kSlabs;
    if (first % kSteps == 0 && level == 0) {
#pragma unroll
      for (int i = 0; i < kLevels; ++i)
        fragments_[i] =
            Format::Fragment::load(blocks_ + i * Format::kBlockBytes, kSlabs == 1 ? self_.group : slab, self_.thread);
    }
#pragma unroll
    for (int j = 0; j < kBurst; ++j) {
      fragments_[level].expand((first + j) % kSteps, a_[j]);
#pragma unroll
      for (uint32_t& word : a_[j]) ptx::pin(word);
    }
  }

  MathThread self_;
  uint32_t tokens_, blocks_;
  typename Format::Fragment fragments_[kLevels];
  uint32_t a_[kBurst][4];
};

// Adds up `k_blocks` from the cursor's stage on, kLevels at a time, which must divide them and a stage's depth.
// Calls started() when the first has arrived.
template <class Format, int kLevels, int kWidth, int kSlabs, class Started>
MEGAMOE_DEVICE void add_k_blocks(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                 CarriedAccumulator<kWidth> (&accumulators)[kSlabs], Started started) {
  constexpr KStage kStage = Multiplier<Format, kWidth, kSlabs, kLevels>::stage();
  constexpr uint32_t kStageBytes = kStage.size(), kDepth = kStage.depth();
  static_assert(kCarryPeriod % kLevels == 0);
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
    int in_period = lesser(remaining, kCarryPeriod / kLevels);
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
    if (remaining == 0) break;
#pragma unroll
    for (auto& accumulator : accumulators) accumulator.carry();
  }
  cursor.step(kStageBytes);
}

template <class Format, int kWidth, int kSlabs, class Started>
MEGAMOE_DEVICE void multiply_carried(const Pipeline& pipeline, StageCursor& cursor, MathThread self, int k_blocks,
                                     CarriedAccumulator<kWidth> (&accumulators)[kSlabs], Started started) {
  if constexpr (kWidth > kMaxUnrolledWidth) {
    add_k_blocks<Format, 1>(pipeline, cursor, self.rematerialized(), k_blocks, accumulators, started);
  } else {
    // Whole stages, and then the K blocks of a short last one in turn.
    constexpr uint32_t kDepth = KStage{kWidth, kSlabs, BlockTraits::of<Format>()}.depth();
    const int rest = k_blocks % kDepth, whole = k_blocks - rest;
    if (whole > 0) add_k_blocks<Format, kDepth>(pipeline, cursor, self.rematerialized(), whole, accumulators, started);
    if (rest == 0) return;
    if (whole > 0 && whole % kCarryPeriod == 0) accumulators[0].carry();
    add_k_blocks<Format, 1>(pipeline, cursor, self.rematerialized(), rest, accumulators, [&] {
      if (whole == 0) started();
    });
  }
}

}  // namespace megamoe::sm90
