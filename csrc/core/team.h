// A team is a set of threads that run a function together: a warp on the GPU, one thread on the CPU.
// Code written against a team serves both back ends.
#pragma once

#include "core/portable.h"

namespace megamoe {

struct SoloTeam {
  static constexpr int kSize = 1;
  MEGAMOE_INLINE int lane() const { return 0; }
  MEGAMOE_INLINE void sync() const {}
  MEGAMOE_INLINE int max(int value) const { return value; }
  MEGAMOE_INLINE bool all(bool value) const { return value; }
  // The sum over lower lanes, saturated at `limit`.
  MEGAMOE_INLINE uint32_t sum_before(uint32_t, uint32_t /*limit*/) const { return 0; }
  // The whole team runs run(lane, value) for each lane whose value is not negative.
  template <class Run>
  MEGAMOE_INLINE void for_each_offer(int value, Run run) const {
    if (value >= 0) run(0, value);
  }
  // On words that the team shares.
  MEGAMOE_INLINE void add(uint32_t* word, uint32_t value) const { *word += value; }
  MEGAMOE_INLINE int exchange(int* word, int value) const {
    const int old = *word;
    *word = value;
    return old;
  }
};

// Replaces values[0..n) with the sums of those before, and sets values[n] to the total.
// No value may exceed `limit`, at which the sums saturate.
template <class Team>
MEGAMOE_INLINE void exclusive_scan(const Team& team, int* values, int n, uint32_t limit = INT32_MAX) {
  const int share = ceil_div(n, Team::kSize);
  const int begin = lesser(team.lane() * share, n), end = lesser(begin + share, n);
  team.sync();
  uint32_t sum = 0;
  MEGAMOE_ROLLED
  for (int i = begin; i < end; ++i) sum = lesser(sum + values[i], limit);
  sum = team.sum_before(sum, limit);
  MEGAMOE_ROLLED
  for (int i = begin; i < end; ++i) {
    const uint32_t value = values[i];
    values[i] = sum;
    sum = lesser(sum + value, limit);
  }
  if (team.lane() == Team::kSize - 1) values[n] = sum;
  team.sync();
}

}  // namespace megamoe
