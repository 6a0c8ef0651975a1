// What a call may need of a kernel. A kernel is built for some of these, and pays for no others.
#pragma once

#include "core/calls.h"

namespace megamoe {

using Features = uint32_t;

constexpr Features kMxfp4 = 1, kBlockFp8 = 2, kBiases = 4, kSharedExpert = 8, kTimeline = 16;
constexpr Features kAllFeatures = kMxfp4 | kBlockFp8 | kBiases | kSharedExpert | kTimeline;

inline Features features_of(const PackedWeights& weights) {
  return (weights.encoding == Encoding::kMxfp4 ? kMxfp4 : kBlockFp8) | (weights.bias.values ? kBiases : 0);
}

inline Features features_of(const FusedCall& call) {
  const Features shared = kSharedExpert | features_of(call.shared_up) | features_of(call.shared_down);
  return features_of(call.up) | features_of(call.down) | (call.has_shared() ? shared : 0) |
         (call.timeline.marks ? kTimeline : 0);
}

}  // namespace megamoe
