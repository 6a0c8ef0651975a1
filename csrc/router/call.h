// The arguments of the router, which picks each token's experts, and the order in which it adds up a logit.
#pragma once

#include "core/arithmetic.h"
#include "core/weight_layout.h"

namespace megamoe::router {

// A logit is the sum, from first to last, of a partial sum for each segment of H. A small batch gives the segments
// to different blocks and a large one to the same, so the batch cannot change the bits.
constexpr int kSegmentK = 512;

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

  MEGAMOE_INLINE int num_segments() const { return ceil_div(hidden, kSegmentK); }
  int num_tiles(TileShape tile) const {
    return ceil_div(num_experts, tile.experts) * ceil_div(num_tokens, tile.tokens);
  }

  // Both aim to give most SMs a block. The stages of a wide FP32 tile would not fit sm_120.
  TileShape tile() const {
    return num_tokens <= kNarrow.tokens ? kNarrow : gate_is_fp32 || num_tiles(kWide) < 96 ? kMedium : kWide;
  }
  int num_parts() const { return num_tiles(kMedium) < 64 ? num_segments() : 1; }
};

struct Call {
  Sizes sizes;
  Rule rule;
  const Bf16* x;
  const void* gate;
  Bias gate_bias, selection_bias;
  const bool* is_padding;  // [token], or null
  int num_parts;
  float* parts;   // [part][token][expert]: one for each segment, or their sum
  float* logits;  // [token][expert]. It may be the only part.
  int64_t* ids;
  float* weights;

  MEGAMOE_INLINE float* part(int index, int token) const {
    return parts + (size_t(index) * sizes.num_tokens + token) * sizes.num_experts;
  }
  MEGAMOE_INLINE bool pads(int token) const { return is_padding && is_padding[token]; }

  // Once every part is written.
  MEGAMOE_INLINE float finish_logit(int token, int expert) const {
    float sum = 0;
    if (num_parts == 1) sum = add_segment(sum, part(0, token)[expert]);
    constexpr int kBatch = 16;  // loads in flight
    for (int first = 0; num_parts > 1 && first < num_parts; first += kBatch) {
      float loaded[kBatch];
      for (int i = 0; i < kBatch; ++i) loaded[i] = first + i < num_parts ? part(first + i, token)[expert] : 0;
      for (int i = 0; i < kBatch; ++i) sum = add_segment(sum, loaded[i]);
    }
    return logits[size_t(token) * sizes.num_experts + expert] = pads(token) ? 0 : sum + gate_bias.at(expert);
  }
};

}  // namespace megamoe::router
