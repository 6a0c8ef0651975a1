// Writes the timeline. Kernels are built once with each recorder, so the usual one pays nothing.
#pragma once

#include "core/timeline.h"
#include "device/memory_model.cuh"

namespace megamoe {

struct NoRecorder {
  MEGAMOE_DEVICE NoRecorder() {}
  MEGAMOE_DEVICE NoRecorder(const Timeline&, int*) {}
  MEGAMOE_DEVICE void start() const {}
  MEGAMOE_DEVICE void operator()(Activity, int = 0) const {}
};

class TimelineRecorder {
 public:
  // `counts` is a word of shared memory for each track.
  MEGAMOE_DEVICE TimelineRecorder(const Timeline& timeline, int* counts) : timeline_(timeline), counts_(counts) {}

  MEGAMOE_DEVICE void start() const {
    if (writes()) counts_[track()] = 0;
    (*this)(Activity::kStart);
  }

  MEGAMOE_DEVICE void operator()(Activity activity, int tile = 0) const {
    if (!writes() || counts_[track()] == timeline_.marks_per_track) return;
    const size_t at =
        (size_t(blockIdx.x) * int(Track::kCount) + track()) * timeline_.marks_per_track + counts_[track()]++;
    timeline_.marks[at] = {ptx::global_timer_ns(), activity, uint32_t(tile)};
  }

 private:
  // A track is a warpgroup for the first two, and a warp after them. Its first thread writes.
  static constexpr int kFirstHelper = 2 * kWarpgroupThreads;

  MEGAMOE_DEVICE static bool writes() {
    return threadIdx.x % (threadIdx.x < kFirstHelper ? kWarpgroupThreads : kWarpThreads) == 0;
  }
  MEGAMOE_DEVICE static int track() {
    return threadIdx.x < kFirstHelper ? threadIdx.x / kWarpgroupThreads
                                      : int(Track::kLoader) + (threadIdx.x - kFirstHelper) / kWarpThreads;
  }

  const Timeline& timeline_;
  int* counts_;
};

}  // namespace megamoe
