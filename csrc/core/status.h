// How ranks name a call to each other, and how a rank tells its host that one failed.
#pragma once

#include "core/identity.h"
#include "core/phases.h"

namespace megamoe {

enum class CallKind : uint32_t { kNone, kFused, kDispatch, kCombine };

// A call's number, which wraps, and its kind. No stamp is zero, so fresh memory matches no call.
// The lowest bits are zero, except in a ready flag whose rank has more phases of tokens to send.
struct Stamp {
  static constexpr uint32_t kPhaseBits = 3, kKindBits = 2, kKindMask = (1 << kKindBits) - 1;
  static_assert(kFirstPhase < 1 << kPhaseBits);
  uint32_t bits;

  MEGAMOE_INLINE static Stamp of(uint32_t number, CallKind kind) {
    return {(number << kKindBits | uint32_t(kind)) << kPhaseBits};
  }
  MEGAMOE_INLINE Stamp after_phase(int phase) const { return {bits | phase}; }
  MEGAMOE_INLINE uint32_t number() const { return bits >> (kKindBits + kPhaseBits); }
  MEGAMOE_INLINE CallKind kind() const { return CallKind(bits >> kPhaseBits & kKindMask); }
  MEGAMOE_INLINE int phase() const { return bits & ((1 << kPhaseBits) - 1); }

  // A peer is at most one call ahead, and gets there only after it has seen this very stamp.
  MEGAMOE_INLINE bool is_reached_by(Stamp seen, uint32_t phase = 0) const {
    return seen.bits - bits <= phase || seen.bits - of(number() + 1, CallKind::kFused).bits < kKindMask << kPhaseBits;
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
