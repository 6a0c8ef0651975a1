// Turns MXFP4 or block-FP8 rows into packed weights.
#pragma once

#include "core/weight_layout.h"

namespace megamoe {

struct PackCall {
  const uint8_t* codes;  // [experts][num_rows][K / 2], or [K] for block FP8
  const void* scales;    // bytes [experts][num_rows][K / 32], or floats [experts][num_rows / 128][K / 128], rounded up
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

// A row's place in the packed weights, and among the rows that the call brings.
struct PackedRow {
  int expert, row, source_row;
};

// The upper row of a pair must be packed first.
template <class Team>
MEGAMOE_INLINE void pack_mxfp4_row(const Team& team, const PackCall& call, PackedRow at) {
  const PackedWeights& packed = call.packed;
  const int num_groups = packed.k / kGroupK, groups_per_block = kBlockK / kGroupK;
  const size_t first_group = (size_t(at.expert) * call.num_rows + at.source_row) * num_groups;
  const auto* groups = reinterpret_cast<const GroupCodes*>(call.codes) + first_group;
  const uint8_t* exponents = static_cast<const uint8_t*>(call.scales) + first_group;

  // Quantizers give all-zero groups arbitrary exponents, which must not cost the others precision.
  int largest = 0;
  for (int g = team.lane(); g < num_groups; g += Team::kSize)
    if (!groups[g].all_zero()) largest = greater<int>(largest, exponents[g]);
  largest = team.max(largest);
  if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = weight_row_scale(largest);

  for (int g = team.lane(); g < num_groups; g += Team::kSize) {
    const int offset = exponents[g] - largest + kMaxExponentOffset;
    GroupCodes codes = groups[g];
    for (uint32_t& word : codes.words) word = pack_word(word, -offset);
    uint8_t* slab = packed.mxfp4_slab(at.expert, at.row, g / groups_per_block);
    const SlabPlace place = SlabPlace::of(at.row % kSlabRows, g % groups_per_block);
    *reinterpret_cast<GroupCodes*>(slab + place.codes_at()) = codes;
    uint8_t& offsets = slab[place.offsets_at()];
    offsets = (place.half ? offsets : 0) | clamped(offset, 0, kMaxExponentOffset) << 4 * place.half;
  }
}

template <class Team>
MEGAMOE_INLINE void pack_block_fp8_row(const Team& team, const PackCall& call, PackedRow at) {
  const PackedWeights& packed = call.packed;
  const int row = at.row % kBlockRows;
  const uint8_t* codes = call.codes + (size_t(at.expert) * call.num_rows + at.source_row) * packed.k;
  const size_t scale_row = size_t(at.expert) * ceil_div(call.num_rows, kBlockRows) + at.source_row / kBlockRows;
  const float* scales = static_cast<const float*>(call.scales) + scale_row * packed.k_blocks();

  if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = 1;
  for (int k = 4 * team.lane(); k < packed.k; k += 4 * Team::kSize) {
    uint8_t* block = packed.block(at.expert, at.row / kBlockRows, k / kBlockK);
    const int position = permuted_k(k % kBlockK);
    *reinterpret_cast<uint32_t*>(block + Fp8Block::chunk_at(row, position / kChunkBytes) + position % kChunkBytes) =
        *reinterpret_cast<const uint32_t*>(codes + k);
    if (k % kBlockK == 0 && row % Fp8Block::kRowsPerScale == 0)
      *reinterpret_cast<float*>(block + Fp8Block::scale_at(row)) = scales[k / kBlockK];
  }
}

template <class Team>
MEGAMOE_INLINE void pack_row_pair(const Team& team, const PackCall& call, int64_t pair) {
  const PackedWeights& packed = call.packed;
  const int expert = pair / (packed.num_rows / 2), pair_in_expert = pair % (packed.num_rows / 2);
  for (int half = 0; half < 2; ++half) {
    const int row = pair_in_expert / 8 * 16 + half * 8 + pair_in_expert % 8;
    const int source_row = packed.original_row(row) - call.first_row;
    if (source_row < 0 || source_row >= call.num_rows) return;
    if (packed.encoding == Encoding::kMxfp4) {
      pack_mxfp4_row(team, call, {expert, row, source_row});
    } else {
      pack_block_fp8_row(team, call, {expert, row, source_row});
    }
  }
}

}  // namespace megamoe
