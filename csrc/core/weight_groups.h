// For an encoding whose groups of K have a size that is known only at run time. A record for each group, with the
// scales of 128 rows, follows those rows' blocks. A K stage gets a window of the records that its K blocks need.
#pragma once

#include "core/shape.h"

namespace megamoe {

struct WeightGroups {
  static constexpr uint32_t kFractionBits = 20;  // enough to divide exactly up to kMaxFeatures
  static constexpr uint32_t kMostRecordBytes = 384;

  uint32_t per_run = 0;  // groups in a run of kGroupK values, as a fraction that is rounded up
  uint16_t count = 0;
  uint16_t record_bytes = 0;

  static WeightGroups of(int k, int count, int record_bytes) {
    if (count == 0) return {};
    return {ceil_div<uint32_t>(1 << kFractionBits, k / count / kGroupK), uint16_t(count), uint16_t(record_bytes)};
  }
  MEGAMOE_INLINE uint32_t group_of(uint32_t run) const { return run * per_run >> kFractionBits; }
  MEGAMOE_INLINE uint32_t bytes() const { return count * record_bytes; }
};

// Leads a window.
struct alignas(16) GroupWindow {
  uint32_t first_fraction, per_run, record_bytes;

  MEGAMOE_INLINE static GroupWindow from(const WeightGroups& groups, uint32_t run) {
    return {run * groups.per_run % (1 << WeightGroups::kFractionBits), groups.per_run, groups.record_bytes};
  }
  // From the window's start. The masks are for the code prefetch, which reads a window that nothing has written.
  MEGAMOE_INLINE uint32_t record_at(uint32_t run) const {
    const uint32_t group = (first_fraction + run * per_run) >> WeightGroups::kFractionBits;
    return sizeof(GroupWindow) + group % 16 * (record_bytes & WeightGroups::kMostRecordBytes);
  }
};

}  // namespace megamoe
