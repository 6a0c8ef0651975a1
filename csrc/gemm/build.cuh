// One build of a kernel: a main loop, and the features that it is compiled for.
//
// A main loop is all that differs between GPUs. It is a type with:
//   kTileRows                 the most tokens in a tile
//   kPrefetchesCode                whether the ring has room for it to run once on no data
//   kMostStageBytes, kLeastRingBytes, kLeastSharedBytes, shared_bytes()
//   kPairing                  the tiles that may take two weight blocks
//   take_math_registers(), take_helper_registers()
//   multiply<encoding>(pipeline, cursor, self, task, started, finish)
//       consumes the task's K stages, calling started() once the first has arrived, and then finish(width, sums),
//       with the sums of each of the warpgroup's slabs in mma's layout
#pragma once

#include "core/features.h"
#include "device/recorder.cuh"

namespace megamoe::gemm {

template <class Loop, Features kBuiltFor>
struct Build {
  using MainLoop = Loop;
  using Recorder = std::conditional_t<(kBuiltFor & kTimeline) != 0, TimelineRecorder, NoRecorder>;
  static constexpr Features kFeatures = kBuiltFor;

  MEGAMOE_INLINE static constexpr bool has(Features features) { return (kFeatures & features) == features; }
  static constexpr bool kMixesEncodings = has(kMxfp4 | kBlockFp8);
  MEGAMOE_INLINE static constexpr Pairing pairing() { return {Loop::kPairing.least_rows, Loop::kPairing.most_rows}; }

  // A constant, where the build has only one.
  MEGAMOE_INLINE static constexpr Encoding known(Encoding encoding) {
    return kMixesEncodings ? encoding : has(kMxfp4) ? Encoding::kMxfp4 : Encoding::kBlockFp8;
  }

  template <class Run>
  MEGAMOE_DEVICE static void with_encoding(Encoding encoding, Run run) {
    if constexpr (kMixesEncodings)
      if (encoding == Encoding::kBlockFp8) return run(std::integral_constant<Encoding, Encoding::kBlockFp8>());
    run(std::integral_constant<Encoding, known(Encoding::kMxfp4)>());
  }
};

}  // namespace megamoe::gemm
