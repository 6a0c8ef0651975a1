// INT4 with groups of any size, and perhaps zero points. A weight is (code - zero point) x scale, rounded to BF16 once.
//
// Stored: codes [N][K / 2], with the even K in the low nibble, FP16 scales [N][groups], any zero points in that shape,
// and a power of two for each row as its factor.
// Packed: NibbleBlocks. A group's record has each row's scale, and then any zero points. The row scales are the
// factors.
#pragma once

#include "formats/nibble_block.h"

namespace megamoe {

class Int4Groups : public FormatDefaults {
  using Fp16 = uint16_t;
  static constexpr uint32_t kZeroPointsAt = kBlockRows * sizeof(Fp16);
  static_assert(kZeroPointsAt + kBlockRows == WeightGroups::kMostRecordBytes);

  static float fp16_to_float(Fp16 bits) {
    const int exponent = bits >> 10 & 31, digits = (bits & 1023) | (exponent ? 1024 : 0);
    const float magnitude = exponent == 31 ? NAN : digits * bits_as<float>(uint32_t(greater(exponent, 1) + 102) << 23);
    return bits >> 15 ? -magnitude : magnitude;
  }

 public:
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{8};
  static constexpr const char* kName = "int4_groups";
  static constexpr uint32_t kBlockBytes = NibbleBlock::kBytes;
  static constexpr BlockSource kSource = BlockSource::kPackedWithGroups;
  static constexpr bool kPairsBlocks = true;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const PackedWeights& packed = call.packed;
    const uint32_t place = NibbleBlock::place_of(at.row % kBlockRows);
    if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = call.factor(at);
    for (int run = team.lane(); run < packed.k / kGroupK; run += Team::kSize)
      NibbleBlock::pack_run<Int4Groups>(call, at, run, [](uint32_t code, int j) { return Int4Bits::place(code, j); });
    for (int group = team.lane(); group < packed.groups.count; group += Team::kSize) {
      uint8_t* record = packed.group_record<Int4Groups>(at.expert, at.row / kBlockRows, group);
      const size_t index = call.index_of(at) * packed.groups.count + group;
      reinterpret_cast<Fp16*>(record)[place] = static_cast<const Fp16*>(call.scales)[index];
      if (packed.groups.record_bytes > kZeroPointsAt)
        record[kZeroPointsAt + place] = call.zero_points ? call.zero_points[index] : Int4Bits::kDefaultZeroPoint;
    }
  }

  static float decode(BlockRow at, float* values) {
    const WeightGroups& groups = at.weights.groups;
    const uint32_t place = NibbleBlock::place_of(at.row_in_block());
    float scales[NibbleBlock::kRuns];
    int zero_points[NibbleBlock::kRuns];
    for (int run = 0; run < NibbleBlock::kRuns; ++run) {
      const int group = groups.group_of(at.k_block * NibbleBlock::kRuns + run);
      const uint8_t* record = at.weights.group_record<Int4Groups>(at.expert, at.row / kBlockRows, group);
      scales[run] = fp16_to_float(reinterpret_cast<const Fp16*>(record)[place]);
      zero_points[run] =
          groups.record_bytes > kZeroPointsAt ? record[kZeroPointsAt + place] : Int4Bits::kDefaultZeroPoint;
    }
    NibbleBlock::decode(at.block<Int4Groups>(), at.row_in_block(), values, [&](uint32_t bits, int j, int run) {
      return bf16_to_float(to_bf16((Int4Bits::code(bits, j) - zero_points[run]) * scales[run]));
    });
    return 1;
  }

#ifdef __CUDACC__
  struct Fragment {
    NibbleBlock::Words words;
    uint32_t scales[NibbleBlock::kRuns], zero_points[NibbleBlock::kRuns];  // of both rows

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread, uint32_t window_at, int level) {
      const auto window = ptx::load_shared<GroupWindow>(window_at);
      const uint32_t quad = NibbleBlock::quad_of(slab, thread);
      Fragment fragment{NibbleBlock::Words::load(block, slab, thread)};
#pragma unroll
      for (int run = 0; run < NibbleBlock::kRuns; ++run) {
        const uint32_t record = window_at + window.record_at(level * NibbleBlock::kRuns + run);
        fragment.scales[run] = ptx::load_shared<uint32_t>(record + quad * 2 * sizeof(Fp16));
        fragment.zero_points[run] =
            ptx::load_shared_if(window.record_bytes > kZeroPointsAt, record + kZeroPointsAt + quad * 2,
                                Int4Bits::kDefaultZeroPoint * 0x101);
      }
      return fragment;
    }

    // A scale is the sum of two BF16 values. The small one's product is exact, so the weight is rounded only once.
    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      const float2 scale = __half22float2(bits_as<__half2>(scales[step / 2]));
      const uint32_t large = ptx::prmt(__float_as_uint(scale.x), __float_as_uint(scale.y), 0x7632);
      const float2 taken = ptx::from_bf16_pair(large);
      const uint32_t small = ptx::to_bf16_pair(scale.x - taken.x, scale.y - taken.y);
      words.expand(step, a, [&](uint32_t word, int j, int half) {
        const uint32_t offsets = ptx::prmt(zero_points[step / 2], Int4Bits::kPairOf128, half ? 0x7151 : 0x7050);
        const uint32_t levels = Int4Bits::levels(word, j, offsets);
        return ptx::multiply_add_pairs(levels, ptx::twice(large, half),
                                       ptx::multiply_pairs(levels, ptx::twice(small, half)));
      });
    }
  };
#endif
};

}  // namespace megamoe
