// Turns MXFP4 rows into packed weights.
#pragma once

#include "core/weight_layout.h"

namespace megamoe {

struct PackCall {
  const uint8_t* codes;      // [experts][num_rows][K / 2]
  const uint8_t* exponents;  // [experts][num_rows][K / 32]
  int num_experts;
  // All of an expert's rows, or its gates or ups alone. The bytes of the other rows are left as they are.
  int first_row, num_rows;
  PackedWeights packed;  // with the true K. Its padding must be zeros already.

  // A unit of work is two rows eight apart, because their exponent offsets share bytes.
  MEGAMOE_INLINE int64_t num_row_pairs() const { return int64_t(num_experts) * packed.num_rows / 2; }
};

struct alignas(kGroupBytes) GroupCodes {
  uint32_t words[4];

  MEGAMOE_INLINE bool all_zero() const { return ((words[0] | words[1] | words[2] | words[3]) & kMagnitudeBits) == 0; }
};

// The FP4 magnitude nearest to `magnitude` / 2^shift, ties to even, for shift >= 1.
MEGAMOE_INLINE uint32_t shrink_magnitude(uint32_t magnitude, int shift) {
  const uint32_t by_shift = shift == 1   ? 0x54322100
                            : shift == 2 ? 0x32211000
                            : shift == 3 ? 0x21100000
                            : shift == 4 ? 0x10000000
                                         : 0;
  return by_shift >> 4 * magnitude & 7;
}

MEGAMOE_INLINE uint32_t pack_word(uint32_t word, int shift) {
  uint32_t packed = 0;
  for (int i = 0; i < 8; ++i) {
    const uint32_t magnitude = word >> 4 * i & 7, sign = word >> (4 * i + 3) & 1;
    packed |= (shift > 0 ? shrink_magnitude(magnitude, shift) : magnitude) << 4 * i | sign << sign_bit(i);
  }
  return packed;
}

template <class Team>
MEGAMOE_INLINE void pack_row_pair(const Team& team, const PackCall& call, int64_t pair) {
  const PackedWeights& packed = call.packed;
  const int num_groups = packed.k / kGroupK, groups_per_block = kBlockK / kGroupK;
  const int expert = pair / (packed.num_rows / 2), pair_in_expert = pair % (packed.num_rows / 2);
  for (int half = 0; half < 2; ++half) {
    const int row = pair_in_expert / 8 * 16 + half * 8 + pair_in_expert % 8;
    const int source_row = packed.original_row(row) - call.first_row;
    if (source_row < 0 || source_row >= call.num_rows) return;
    const size_t first_group = (size_t(expert) * call.num_rows + source_row) * num_groups;
    const auto* groups = reinterpret_cast<const GroupCodes*>(call.codes) + first_group;
    const uint8_t* exponents = call.exponents + first_group;

    // Quantizers give all-zero groups arbitrary exponents, which must not cost the others precision.
    int largest = 0;
    for (int g = team.lane(); g < num_groups; g += Team::kSize)
      if (!groups[g].all_zero()) largest = greater<int>(largest, exponents[g]);
    largest = team.max(largest);
    if (team.lane() == 0) *packed.row_scale(expert, row) = weight_row_scale(largest);

    for (int g = team.lane(); g < num_groups; g += Team::kSize) {
      const int offset = exponents[g] - largest + kMaxExponentOffset;
      GroupCodes codes = groups[g];
      for (uint32_t& word : codes.words) word = pack_word(word, -offset);
      uint8_t* slab = packed.slab(expert, row, g / groups_per_block);
      const SlabPlace place = SlabPlace::of(row % kSlabRows, g % groups_per_block);
      *reinterpret_cast<GroupCodes*>(slab + place.codes_at()) = codes;
      uint8_t& offsets = slab[place.offsets_at()];
      offsets = (half ? offsets : 0) | clamped(offset, 0, kMaxExponentOffset) << 4 * half;
    }
  }
}

}  // namespace megamoe
