// The arguments of the router, which picks each token's experts, and the order in which it adds up a logit.
#pragma once

#include "core/arithmetic.h"
#include "core/shape.h"
#include "core/weight_layout.h"

namespace megamoe::router {

// A logit is the sum, from first to last, of a sum for each span of H, which is that of one for each of its segments.
// A block takes a segment, a span or all of H, as the batch grows, so the batch cannot change the bits.
constexpr int kSegmentK = 512, kSegmentsPerSpan = 4, kSpanK = kSegmentsPerSpan * kSegmentK;
constexpr int kStageK = kLineBytes / sizeof(Bf16);

MEGAMOE_INLINE float add_segment(float logit, float segment) { return logit + segment; }

enum class Scoring : int { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Rule {
  Scoring scoring;
  int topk;
  int num_groups;   // It divides the experts, and leaves a group at least two.
  int topk_groups;  // They hold at least topk experts.
  bool renormalize;
  float scale;
};

// The logits that one block computes.
struct TileShape {
  int experts, tokens;
  constexpr bool operator==(const TileShape&) const = default;
};

constexpr TileShape kNarrow{16, 32}, kMedium{64, 64}, kWide{128, 128};

struct Sizes {
  int num_tokens, hidden, num_experts;
  bool gate_is_fp32;  // or BF16

  int num_tiles(TileShape tile) const {
    return ceil_div(num_experts, tile.experts) * ceil_div(num_tokens, tile.tokens);
  }

  // These aim to give most SMs a block. The stages of a wide FP32 tile would not fit sm_120.
  TileShape tile() const {
    const bool few_narrow = part_k() == kSegmentK && num_tiles(kNarrow) * num_parts() <= 256;
    if (num_tokens <= kNarrow.tokens || few_narrow) return kNarrow;
    return gate_is_fp32 || num_tiles(kWide) * num_parts() < 96 ? kMedium : kWide;
  }
  int part_k() const {
    const int tiles = num_tiles(kWide);
    return tiles >= 128 ? round_up(hidden, kSpanK) : tiles * ceil_div(hidden, kSpanK) >= 64 ? kSpanK : kSegmentK;
  }
  int num_parts() const { return ceil_div(hidden, part_k()); }
};

struct Call {
  Sizes sizes;
  Rule rule;
  const Bf16* x;
  const void* gate;
  Bias gate_bias, selection_bias;
  const bool* is_padding;  // [token], or null
  float* parts;            // [part][token][expert]: the sums over each part_k of H
  float* logits;           // [token][expert]. It may be the only part.
  int64_t* ids;
  float* weights;
  int part_k = sizes.part_k(), num_parts = sizes.num_parts();

  MEGAMOE_INLINE float* part(int index, int token) const {
    return parts + (size_t(index) * sizes.num_tokens + token) * sizes.num_experts;
  }

  // Once every part is written.
  MEGAMOE_INLINE float add_parts(int token, int expert) const {
    const float* first = part(0, token) + expert;
    if (num_parts == 1) return add_segment(0, *first);
    return num_parts <= kSegmentsPerSpan ? add_parts<kSegmentsPerSpan>(first) : add_parts<4 * kSegmentsPerSpan>(first);
  }

 private:
  template <int kLoadsInFlight>
  MEGAMOE_INLINE float add_parts(const float* next) const {
    const uint32_t stride = sizes.num_tokens * sizes.num_experts;  // Only a small call has several parts.
    float sum = 0;
    MEGAMOE_ROLLED
    for (int left = num_parts; left > 0; left -= kLoadsInFlight, next += kLoadsInFlight * stride) {
      float loaded[kLoadsInFlight];
      for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = i < left ? next[i * stride] : 0;
      for (int i = 0; i < kLoadsInFlight; i += kSegmentsPerSpan) {
        // Unless the parts are segments, these four are spans.
        float span = part_k == kSegmentK ? 0 : sum;
        for (int j = i; j < i + kSegmentsPerSpan; ++j) span = add_segment(span, loaded[j]);
        sum = part_k == kSegmentK ? add_segment(sum, span) : span;
      }
    }
    return sum;
  }
};

}  // namespace megamoe::router
