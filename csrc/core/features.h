// What a call may need of a kernel. A kernel is built for some of these, and pays for no others.
#pragma once

#include "core/calls.h"

namespace megamoe {

using Features = uint32_t;

constexpr Features kAllEncodings = 0xFFFF;  // a bit each
constexpr Features kBiases = 1 << 16, kSharedExpert = 1 << 17, kTimeline = 1 << 18;
constexpr Features kAllOptions = kBiases | kSharedExpert | kTimeline;

MEGAMOE_INLINE constexpr Features feature_of(Encoding encoding) { return 1u << int(encoding); }

inline Features features_of(const PackedWeights& weights) {
  return feature_of(weights.encoding) | (weights.bias.values ? kBiases : 0);
}

inline Features features_of(const FusedCall& call) {
  const Features shared = call.has_shared() ? features_of(call.shared_up) | features_of(call.shared_down) : 0;
  return features_of(call.up) | features_of(call.down) | shared | (call.shared.rows ? kSharedExpert : 0) |
         (call.timeline.marks ? kTimeline : 0);
}

}  // namespace megamoe
