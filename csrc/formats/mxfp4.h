// MXFP4: E2M1 codes with a power-of-two scale each 32. The scales are folded into E4M3, under one scale a row.
//
// Stored: codes [N][K / 2], with the even K in the low nibble, and UE8M0 exponents [N][K / 32].
// Packed: a slab is in the order in which a warpgroup reads it: 16 bytes a thread for its upper row, the same for its
// lower row, then one byte a thread with the two rows' exponent offsets.
#pragma once

#include "formats/concepts.h"
#include "formats/fp8_tokens.h"

#ifdef __CUDACC__
#include "ptx/convert.cuh"
#include "ptx/copy.cuh"
#endif

namespace megamoe {

class Mxfp4 : public FormatDefaults {
  static constexpr int kGroupBytes = kGroupK / 2, kGroupsPerBlock = kBlockK / kGroupK;
  static constexpr int kSlabHalfBytes = kSlabThreads * kGroupBytes;
  static constexpr int kSlabOffsetsAt = 2 * kSlabHalfBytes;
  static constexpr int kSlabBytes = kSlabOffsetsAt + kSlabThreads;

  // Where one group of one row lies in a slab.
  struct SlabPlace {
    int thread;
    int half;  // 0 for a thread's upper row, 1 for the row eight below it

    MEGAMOE_INLINE static SlabPlace of(int row, int group) {
      return {row / 16 * 32 + row % 8 * 4 + group, row % 16 / 8};
    }
    MEGAMOE_INLINE int codes_at() const { return half * kSlabHalfBytes + thread * kGroupBytes; }
    MEGAMOE_INLINE int offsets_at() const { return kSlabOffsetsAt + thread; }
    MEGAMOE_INLINE uint32_t offset_in(uint32_t byte) const { return half ? byte >> 4 : byte & 15; }
  };

  // The E4M3 codes of FP4's eight magnitudes at one exponent offset, a byte each.
  struct MagnitudeTable {
    uint32_t low, high;

    MEGAMOE_INLINE static MagnitudeTable at(uint32_t offset) {
      return {0x14100800 + offset * 0x08080800, 0x24201C18 + offset * 0x08080808};
    }
  };

  // A packed word holds eight values. Nibble i has value i's magnitude; the signs are placed so that
  // one shift brings those of values 0 to 3, and none those of 4 to 7, to the top bits of the bytes.
  MEGAMOE_INLINE static constexpr int sign_bit(int value) { return value % 4 * 8 + value / 4 * 4 + 3; }
  static constexpr uint32_t kMagnitudeBits = 0x77777777;

  struct alignas(kGroupBytes) GroupCodes {
    uint32_t words[4];

    MEGAMOE_INLINE bool all_zero() const { return ((words[0] | words[1] | words[2] | words[3]) & kMagnitudeBits) == 0; }
  };

 public:
  using Tokens = Fp8Tokens;
  static constexpr Encoding kId{0};
  static constexpr const char* kName = "mxfp4";
  static constexpr uint32_t kBlockBytes = kSlabsPerBlock * kSlabBytes;
  static constexpr bool kPairsBlocks = true;

  // FP4 times 2^(offset - 5) is a normal E4M3 value for offsets from 0 to this.
  static constexpr int kMaxExponentOffset = 11;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const PackedWeights& packed = call.packed;
    const int num_groups = packed.k / kGroupK;
    const size_t first_group = call.index_of(at) * num_groups;
    const auto* groups = reinterpret_cast<const GroupCodes*>(call.codes) + first_group;
    const uint8_t* exponents = static_cast<const uint8_t*>(call.scales) + first_group;

    // Quantizers give all-zero groups arbitrary exponents, which must not cost the others precision.
    int largest = 0;
    for (int g = team.lane(); g < num_groups; g += Team::kSize)
      if (!groups[g].all_zero()) largest = greater<int>(largest, exponents[g]);
    largest = team.max(largest);
    if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = row_scale(largest);

    for (int g = team.lane(); g < num_groups; g += Team::kSize) {
      const int offset = exponents[g] - largest + kMaxExponentOffset;
      GroupCodes codes = groups[g];
      for (uint32_t& word : codes.words) word = pack_word(word, -offset);
      uint8_t* slab = packed.block<Mxfp4>(at.expert, at.row / kBlockRows, g / kGroupsPerBlock) + slab_at(at.row);
      const SlabPlace place = SlabPlace::of(at.row % kSlabRows, g % kGroupsPerBlock);
      *reinterpret_cast<GroupCodes*>(slab + place.codes_at()) = codes;
      uint8_t& offsets = slab[place.offsets_at()];
      offsets = (place.half ? offsets : 0) | clamped(offset, 0, kMaxExponentOffset) << 4 * place.half;
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t* slab = at.block<Mxfp4>() + slab_at(at.row);
    for (int group = 0; group < kGroupsPerBlock; ++group) {
      const auto place = SlabPlace::of(at.row % kSlabRows, group);
      const auto table = bits_as<uint64_t>(MagnitudeTable::at(place.offset_in(slab[place.offsets_at()])));
      uint32_t words[kGroupK / 8];
      memcpy(words, slab + place.codes_at(), sizeof(words));
      for (int i = 0; i < kGroupK; ++i) {
        const uint32_t word = words[i / 8], magnitude = word >> 4 * (i % 8) & 7, sign = word >> sign_bit(i % 8) & 1;
        values[Tokens::position(group * kGroupK + i)] = kFp8Values[Fp8(table >> 8 * magnitude) | sign << 7];
      }
    }
    return 1;
  }

#ifdef __CUDACC__
  // A scale group of each of two rows.
  struct Fragment {
    uint4 words[2];
    MagnitudeTable tables[2];

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const uint32_t first = block + slab * kSlabBytes;
      Fragment fragment;
      const uint32_t offsets = ptx::load_shared<uint8_t>(first + SlabPlace{thread}.offsets_at());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const SlabPlace place{thread, half};
        fragment.words[half] = ptx::load_shared<uint4>(first + place.codes_at());
        fragment.tables[half] = MagnitudeTable::at(place.offset_in(offsets));
      }
      return fragment;
    }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      static_assert(sign_bit(0) == 3 && sign_bit(4) == 7);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t steps[] = {words[half].x, words[half].y, words[half].z, words[half].w};
        const uint32_t word = steps[step], magnitudes = word & kMagnitudeBits;
        const MagnitudeTable& table = tables[half];
        a[half] = ptx::prmt(table.low, table.high, magnitudes) | (word << 4 & 0x80808080);
        a[2 + half] = ptx::prmt(table.low, table.high, magnitudes >> 16) | (word & 0x80808080);
      }
    }
  };
#endif

 private:
  MEGAMOE_INLINE static int slab_at(int row) { return row % kBlockRows / kSlabRows * kSlabBytes; }

  // The scale of a row whose largest group has this exponent and so gets kMaxExponentOffset.
  MEGAMOE_INLINE static float row_scale(int largest_exponent) {
    return exponent_to_scale(largest_exponent) * (1.0f / (1 << (kMaxExponentOffset - 5)));
  }

  // The FP4 magnitude nearest to `magnitude` / 2^shift, ties to even, for shift >= 1.
  MEGAMOE_INLINE static uint32_t shrink_magnitude(uint32_t magnitude, int shift) {
    const uint32_t by_shift = shift == 1   ? 0x54322100
                              : shift == 2 ? 0x32211000
                              : shift == 3 ? 0x21100000
                              : shift == 4 ? 0x10000000
                                           : 0;
    return by_shift >> 4 * magnitude & 7;
  }

  MEGAMOE_INLINE static uint32_t pack_word(uint32_t word, int shift) {
    uint32_t packed = 0;
    for (int i = 0; i < 8; ++i) {
      const uint32_t magnitude = word >> 4 * i & 7, sign = word >> (4 * i + 3) & 1;
      packed |= (shift > 0 ? shrink_magnitude(magnitude, shift) : magnitude) << 4 * i | sign << sign_bit(i);
    }
    return packed;
  }
};

}  // namespace megamoe
