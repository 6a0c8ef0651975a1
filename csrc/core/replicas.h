// Logical expert ids to physical ones, where an expert may have several replicas.
#pragma once

#include "core/identity.h"
#include "core/shape.h"

namespace megamoe {

// An offset for each logical expert and one for the end, and then the physical ids, sorted by logical expert.
struct ReplicaTable {
  const int* words;
  int num_logical;
  int num_physical;

  // Successive turns go round an expert's replicas. An id that names no expert, or a damaged table, gives -1.
  MEGAMOE_INLINE int pick(int64_t logical, uint32_t turn) const {
    if (uint64_t(logical) >= uint64_t(num_logical)) return -1;
    const uint32_t first = words[logical], end = words[logical + 1];
    if (first >= end || end > uint32_t(num_physical)) return -1;
    return words[num_logical + 1 + first + turn % (end - first)];
  }
};

struct Placement {
  const int64_t* experts;  // the logical one in each physical slot
  int num_logical;
  int num_physical;
};

// Picks as a ReplicaTable does, and takes a team only three steps to build.
class ReplicaLists {
 public:
  template <class Team>
  MEGAMOE_INLINE void build(const Team& team, const Placement& placement) {
    const auto [experts, num_logical, num_physical] = placement;
    for (int e = team.lane(); e < num_logical; e += Team::kSize) heads_[e] = kEnd;
    if (team.lane() == 0) hash_ = is_invalid_ = 0;
    team.sync();
    for (int slot = team.lane(); slot < num_physical; slot += Team::kSize) {
      const int64_t expert = experts[slot];
      if (uint64_t(expert) >= uint64_t(num_logical)) {
        team.exchange(&is_invalid_, 1);
        continue;
      }
      next_[slot] = team.exchange(&heads_[expert], slot);
      if (expert != slot) team.add(&hash_, mix(slot * kMaxExperts + expert));
    }
    team.sync();
    for (int e = team.lane(); e < num_logical; e += Team::kSize) {
      if (heads_[e] == kEnd) team.exchange(&is_invalid_, 1);
      for (int slot = heads_[e]; slot != kEnd; slot = next_[slot]) turns_[slot] = count_below(e, slot);
    }
    team.sync();
  }

  MEGAMOE_INLINE uint32_t digest() const { return is_invalid_ ? kInvalidPlacement : hash_ % kOtherRanksExperts; }

  MEGAMOE_INLINE int pick(const Placement& placement, int64_t logical, uint32_t turn) const {
    if (is_invalid_ || uint64_t(logical) >= uint64_t(placement.num_logical)) return -1;
    turn %= count_below(logical, kMaxExperts);
    int slot = heads_[logical];
    while (turns_[slot] != turn) slot = next_[slot];
    return slot;
  }

 private:
  static constexpr int kEnd = -1;

  MEGAMOE_INLINE static uint32_t mix(uint64_t value) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    value *= kGoldenRatio;
    return (value ^ value >> 32) * kGoldenRatio >> 32;
  }

  MEGAMOE_INLINE int count_below(int expert, int limit) const {
    int count = 0;
    for (int slot = heads_[expert]; slot != kEnd; slot = next_[slot]) count += slot < limit;
    return count;
  }

  // An expert's slots are linked in no fixed order, so each has its place in the turns.
  int heads_[kMaxExperts];
  int16_t next_[kMaxExperts];
  uint16_t turns_[kMaxExperts];
  uint32_t hash_;
  int is_invalid_;
};

}  // namespace megamoe
