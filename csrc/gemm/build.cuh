// One build of a kernel: a main loop, and the features that it is compiled for.
//
// A main loop is all that differs between GPUs. It is a type with:
//   kTileRows                 the most tokens in a tile
//   kPrefetchesCode           whether the ring has room for it to run once on no data
//   kMostStageBytes, kLeastRingBytes, kLeastSharedBytes, shared_bytes()
//   kSpareSharedBytes         what it leaves a puller, which has too few registers for its loads in flight
//   kPairing<Tokens>          the tiles that may take two weight blocks
//   take_math_registers(), take_helper_registers()
//   multiply<Format>(pipeline, cursor, self, task, started, finish)
//       for a BuiltFormat: consumes the task's K stages, calling started() once the first has arrived, and then
//       finish(width, accumulators), with one for each of the warpgroup's slabs
#pragma once

#include <bit>

#include "device/recorder.cuh"
#include "formats/table.h"
#include "gemm/task.cuh"

namespace megamoe::gemm {

// Its encodings all take the same token type. Those among kTuned get every width of tile.
template <class Loop, Features kBuiltFor, Features kTuned = kBuiltFor>
struct Build {
  using MainLoop = Loop;
  using Recorder = std::conditional_t<(kBuiltFor & kTimeline) != 0, TimelineRecorder, NoRecorder>;
  static constexpr Features kFeatures = kBuiltFor;
  static constexpr Encoding kFirstEncoding = Encoding(std::countr_zero(kFeatures));
  using Tokens = typename std::tuple_element_t<int(kFirstEncoding), WeightFormats>::Tokens;
  static_assert((kFeatures & kAllEncodings & ~kEncodingsFor<Tokens>) == 0);

  MEGAMOE_INLINE static constexpr bool has(Features features) { return (kFeatures & features) == features; }
  template <BlockSource kSource>
  static constexpr bool kReads = (kFeatures & kEncodingsFrom<kSource>) != 0;
  static constexpr bool kMixesEncodings = !std::has_single_bit(kFeatures & kAllEncodings);
  static constexpr bool kIsTransposed = (kFeatures & kTransposedEncodings) != 0;
  static_assert(!kIsTransposed || !kMixesEncodings);

  static constexpr int kLastEncoding = std::bit_width(kFeatures & kAllEncodings) - 1;
  // The routed experts' encoding, in a build that is tuned for one beside a shared expert's.
  using LastFormat = std::tuple_element_t<kLastEncoding, WeightFormats>;
  static constexpr Pairing kLoopPairing = Loop::template kPairing<Tokens>;
  static constexpr bool kCutsTiles = kLoopPairing.cuts_tiles && (kTuned & kPairedEncodings) != 0;
  static constexpr int kCutRows = kCutsTiles ? kLoopPairing.most_rows : Loop::kTileRows;
  static constexpr int kTileRows = LastFormat::kHasLargeBlocks ? Loop::kTileRows : kCutRows;
  static_assert(kCutRows >= kLeastTileRows);

  template <class Format>
  using Built = BuiltFormat<Format, (kTuned & feature_of(Format::kId)) != 0, kTileRows>;

  // Below 400 rows, a further tile costs large blocks more than pairs gain.
  MEGAMOE_INLINE static constexpr TileLimit tile_limit() { return {kTileRows, kCutRows, 400}; }
  MEGAMOE_INLINE static constexpr Pairing pairing() {
    constexpr Pairing kPairing = kLoopPairing;
    if (!(kTuned & kPairedEncodings)) return {.most_rows = 0};
    return LastFormat::kHasLargeBlocks ? Pairing{.least_rows = 64, .most_rows = kPairing.most_rows} : kPairing;
  }

  // These two are constants, where the build has only one encoding.
  MEGAMOE_INLINE static constexpr Encoding known(Encoding encoding) {
    return kMixesEncodings ? encoding : kFirstEncoding;
  }
  MEGAMOE_INLINE static constexpr BlockTraits traits(Encoding encoding) {
    return with_format<kFeatures>(encoding, []<class Format>(Format) { return Built<Format>::traits(); });
  }
};

}  // namespace megamoe::gemm
