// How ranks name a call to each other, and how a rank tells its host that one failed.
#pragma once

#include "core/identity.h"

namespace megamoe {

enum class CallKind : uint32_t { kNone, kFused, kDispatch, kCombine };

// A call's number, which wraps, and its kind. No stamp is zero, so fresh memory matches no call.
struct Stamp {
  static constexpr uint32_t kKindBits = 2, kKindMask = (1 << kKindBits) - 1;
  uint32_t bits;

  MEGAMOE_INLINE static Stamp of(uint32_t number, CallKind kind) { return {number << kKindBits | uint32_t(kind)}; }
  MEGAMOE_INLINE uint32_t number() const { return bits >> kKindBits; }
  MEGAMOE_INLINE CallKind kind() const { return CallKind(bits & kKindMask); }

  // A peer is at most one call ahead, and gets there only after it has seen this very stamp.
  MEGAMOE_INLINE bool is_reached_by(Stamp seen) const {
    return seen.bits == bits || seen.bits - of(number() + 1, CallKind::kFused).bits < kKindMask;
  }
  MEGAMOE_INLINE bool clashes_with(Stamp seen) const {
    return seen.number() == number() && seen.kind() != kind() && seen.kind() != CallKind::kNone;
  }
};

enum class WaitSite : uint32_t {
  kNone,
  // These three expect a stamp, and the rest a count.
  kPeerRouting,
  kPeerReady,
  kPeerDone,
  kRowsPulled,
  kRowsActivated,
  kRowsRestaged,
  kRingRowsFree,
  kEarlierCall,
};

MEGAMOE_INLINE constexpr bool expects_stamp(WaitSite site) { return site <= WaitSite::kPeerDone; }

enum class Cause : uint32_t {
  kNone,
  kTimeout,
  kOtherKindOfCall,
  kPeerGaveUp,
  kCancelled,
  kOverlap,
  kDisagreement,
  kHostError
};

// The first wait that was given up.
struct Failure {
  WaitSite site;
  int peer;
  uint32_t expected;
  uint32_t seen;
  int aborted_rank;  // with kPeerGaveUp, the rank that did
};

// A rank whose identity does not agree with rank 0's. It may be rank 0.
struct Disagreement {
  int peer;
  Identity first, theirs;
};

// It lives in host memory, which the host reads and writes without synchronizing.
struct Status {
  uint32_t cause;  // a Cause, written after its details
  Failure failure;
  Disagreement disagreement;
  uint32_t cancelled;  // written by the host
};

}  // namespace megamoe
