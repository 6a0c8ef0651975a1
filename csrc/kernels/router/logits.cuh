// One block's tile of the gate GEMM. In a tile of any shape, a logit takes the same instructions in the same order.
#pragma once

#include "device/memory_model.cuh"
#include "kernels/router/gate.cuh"
#include "kernels/router/tile_origin.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"

namespace megamoe::router {

template <class GateValue, int kExperts, int kTokens, int kWarpExperts, int kWarpTokens, int kStages>
class LogitTile {
  using Gate = GateFragment<GateValue>;
  static constexpr int kStagesPerSegment = kSegmentK / kStageK, kStagesPerSpan = kSpanK / kStageK;
  static constexpr int kExpertSteps = kWarpExperts / kStepExperts, kTokenSteps = kWarpTokens / kStepTokens;
  static constexpr uint32_t kGateAt = kTokens * kLineBytes;
  static constexpr uint32_t kStageBytes = kGateAt + Gate::kLinesPerRow * kExperts * kLineBytes;

 public:
  static constexpr int kThreads = kExperts / kWarpExperts * (kTokens / kWarpTokens) * kWarpThreads;
  static constexpr uint32_t kSharedBytes = kStages * kStageBytes;

  MEGAMOE_DEVICE LogitTile(const Call& call, uint32_t shared)
      : call_(call), shared_(shared), origin_(TileOrigin::of_block(call, kExperts, kTokens)) {}

  MEGAMOE_DEVICE void run() const {
    Sums span = {}, segment = {};
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage);
#pragma unroll 1
    for (int stage = 0; stage < origin_.num_stages; ++stage) {
      ptx::await_copies<kStages - 2>();
      __syncthreads();  // Every thread's copies of this stage have arrived, and nobody still reads the last.
      load(stage + kStages - 1);
      multiply(address_of(stage), segment);
      if ((stage + 1) % kStagesPerSegment == 0 || stage + 1 == origin_.num_stages)
        for_each_sum([&](int e, int t, int i) {
          span[e][t][i] = add_segment(span[e][t][i], segment[e][t][i]);
          segment[e][t][i] = 0;
        });
      if ((stage + 1) % kStagesPerSpan == 0 || stage + 1 == origin_.num_stages)
        finish_span(span, segment, stage >= kStagesPerSpan);
    }
  }

 private:
  using Sums = float[kExpertSteps][kTokenSteps][4];

  template <class Run>
  MEGAMOE_DEVICE static void for_each_sum(Run run) {
#pragma unroll
    for (int i = 0; i < kExpertSteps * kTokenSteps * 4; ++i) run(i / 4 / kTokenSteps, i / 4 % kTokenSteps, i % 4);
  }

  MEGAMOE_DEVICE static int lane() { return threadIdx.x % kWarpThreads; }
  MEGAMOE_DEVICE static int warp_expert() {
    return threadIdx.x / kWarpThreads / (kTokens / kWarpTokens) * kWarpExperts;
  }
  MEGAMOE_DEVICE static int warp_token() { return threadIdx.x / kWarpThreads % (kTokens / kWarpTokens) * kWarpTokens; }
  MEGAMOE_DEVICE uint32_t address_of(int stage) const { return shared_ + uint32_t(stage) % kStages * kStageBytes; }

  // A line of each of kRows rows of a matrix [num_rows][H], from `column` on. Rows past its end are zero.
  template <int kRows, class Value>
  MEGAMOE_DEVICE void load_lines(uint32_t to, const Value* column, int first_row, int num_rows) const {
    constexpr int kRowsAtOnce = kThreads / kChunksPerBlock;
    static_assert(kRows % kRowsAtOnce == 0);
    const int chunk = threadIdx.x % kChunksPerBlock;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsAtOnce; ++pass) {
      const int line = pass * kRowsAtOnce + threadIdx.x / kChunksPerBlock, row = first_row + line;
      const Value* from = column + size_t(lesser(row, num_rows - 1)) * call_.sizes.hidden;
      ptx::copy_async(chunk_address(to, line, chunk), from + chunk * (kChunkBytes / sizeof(Value)), row < num_rows);
    }
  }

  // Past the last stage it commits an empty group, so that a wait always counts back the same number.
  MEGAMOE_DEVICE void load(int stage) const {
    if (stage < origin_.num_stages) {
      const int k = origin_.k + stage * kStageK;
      load_lines<kTokens>(address_of(stage), call_.x + k, origin_.token, call_.sizes.num_tokens);
#pragma unroll
      for (int run = 0; run < Gate::kLinesPerRow; ++run)
        load_lines<kExperts>(address_of(stage) + kGateAt + run * kExperts * kLineBytes,
                             static_cast<const GateValue*>(call_.gate) + k + run * (kStageK / Gate::kLinesPerRow),
                             origin_.expert, call_.sizes.num_experts);
    }
    ptx::commit_copies();
  }

  MEGAMOE_DEVICE static void multiply(uint32_t stage, Sums& sums) {
#pragma unroll
    for (int first = 0; first < kStageK / kStepK; first += 2) {
      uint32_t tokens[kTokenSteps][4];  // two steps of K
#pragma unroll
      for (int t = 0; t < kTokenSteps; ++t)
        ptx::load_matrices(chunk_address(stage, warp_token() + t * kStepTokens + lane() % 8, 2 * first + lane() / 8),
                           tokens[t]);
#pragma unroll
      for (int i = 0; i < 2 * kExpertSteps; ++i) {
        const int step = i / kExpertSteps, e = i % kExpertSteps;
        const Gate gate(stage + kGateAt, kExperts, warp_expert() + e * kStepExperts, first + step, lane());
#pragma unroll
        for (int j = 0; j < Gate::kTerms * kTokenSteps; ++j) {
          const int t = j % kTokenSteps;
          ptx::mma(sums[e][t], gate.terms[j / kTokenSteps], tokens[t][2 * step], tokens[t][2 * step + 1]);
        }
      }
    }
  }

  // `spare` is zero before and after, and `span` after.
  MEGAMOE_DEVICE void finish_span(Sums& span, Sums& spare, bool follows_another) const {
    if (follows_another) for_each_logit([&](int e, int t, int i, float* logit) { spare[e][t][i] = *logit; });
    for_each_logit([&](int e, int t, int i, float* logit) { *logit = add_segment(spare[e][t][i], span[e][t][i]); });
    for_each_sum([&](int e, int t, int i) { span[e][t][i] = spare[e][t][i] = 0; });
  }

  template <class Run>
  MEGAMOE_DEVICE void for_each_logit(Run run) const {
    for_each_sum([&](int e, int t, int i) {
      const int expert = origin_.expert + warp_expert() + e * kStepExperts + i / 2 * 8 + lane() / 4;
      const int token = origin_.token + warp_token() + t * kStepTokens + lane() % 4 * 2 + i % 2;
      if (expert < call_.sizes.num_experts && token < call_.sizes.num_tokens)
        run(e, t, i, call_.part(blockIdx.y, token) + expert);
    });
  }

  const Call& call_;
  uint32_t shared_;
  TileOrigin origin_;
};

// A narrow tile has all of a segment on its way at once.
template <class GateValue>
using NarrowTile = LogitTile<GateValue, kNarrow.experts, kNarrow.tokens, 16, 8, kSegmentK / kStageK + 1>;
template <class GateValue>
using MediumTile = LogitTile<GateValue, kMedium.experts, kMedium.tokens, 32, 32, 4>;
using WideTile = LogitTile<Bf16, kWide.experts, kWide.tokens, 64, 32, 3>;

}  // namespace megamoe::router
