// The optional record of what each warp of the fused kernel did, and when.
#pragma once

#include "core/portable.h"

namespace megamoe {

enum class Track : int { kMath0, kMath1, kLoader, kReporter, kPuller, kRestager, kCount };

inline constexpr const char* kTrackNames[] = {"math 0", "math 1", "loader", "reporter", "puller", "restager"};
static_assert(sizeof(kTrackNames) / sizeof(char*) == int(Track::kCount));

enum class Activity : uint32_t {
  kNone,
  kStart,
  kRoute,
  kStageInputs,
  kAwaitRouting,
  kPlan,
  kAwaitPeers,
  kAwaitRing,
  kPull,
  kAwaitTokens,
  kLoad,
  kAwaitOperands,
  kGemm1,
  kActivate,
  kAwaitGemm1,
  kRestage,
  kGemm2,
  kPush,
  kSignal,
  kSum,
  kCount
};

inline constexpr const char* kActivityNames[] = {
    "",        "start",          "route",      "stage inputs", "wait: routing",
    "plan",    "wait: peers",    "wait: ring", "pull",         "wait: tokens",
    "load",    "wait: operands", "GEMM 1",     "SwiGLU",       "wait: GEMM 1",
    "restage", "GEMM 2",         "push",       "signal",       "sum"};
static_assert(sizeof(kActivityNames) / sizeof(char*) == int(Activity::kCount));

// An activity lasts until its track's next mark.
struct alignas(16) Mark {
  uint64_t time_ns;
  Activity activity;
  uint32_t tile;
};

// [block][track][marks_per_track], zeroed. A full track drops its later marks.
struct Timeline {
  Mark* marks;  // null when off
  int marks_per_track;
};

}  // namespace megamoe
