// MXFP8: E4M3 codes with a power-of-two scale for each 32 of K, in each row or in each 32 rows.
//
// Stored: codes [N][K], and UE8M0 exponents [N / rows a scale][K / 32].
// Packed: an OperandBlock, and then four exponents for each row or run of rows. The row scales are ones.
//
// An instruction of the tensor cores mixes the four groups of a K block, so groups with different exponents take a
// pass each. To make that rare, a row's group is moved to the K block's largest exponent if that loses no bit.
#pragma once

#include "formats/operand_block.h"

namespace megamoe {

template <class Format, int kRowsPerScale>
class Mxfp8Layout : public FormatDefaults {
  static constexpr int kGroups = kBlockK / kGroupK;

  MEGAMOE_INLINE static uint32_t exponents_at(uint32_t row) {
    return OperandBlock::kBytes + row / kRowsPerScale * kGroups;
  }

 public:
  using Tokens = Fp8Tokens;
  static constexpr uint32_t kBlockBytes =
      OperandBlock::kBytes + round_up(kBlockRows / kRowsPerScale * kGroups, kLineBytes);
  static constexpr Scaling kScaling = Scaling::kEachPass;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    const PackedWeights& packed = call.packed;
    const int row = at.row % kBlockRows, num_groups = packed.k / kGroupK;
    const auto* exponents = static_cast<const uint8_t*>(call.scales) + call.index_of(at) / kRowsPerScale * num_groups;
    if (team.lane() == 0) *packed.row_scale(at.expert, at.row) = 1;
    OperandBlock::pack_fp8<Format>(team, call, at);
    team.sync();
    for (int first = team.lane() * kGroups; first < num_groups; first += Team::kSize * kGroups) {
      uint8_t* block = packed.block<Format>(at.expert, at.row / kBlockRows, first / kGroups);
      if (row % kRowsPerScale > 0) break;
      // The padding of a last K block is zeros under its neighbour's exponent.
      for (int g = 0; g < kGroups; ++g) block[exponents_at(row) + g] = exponents[lesser(first + g, num_groups - 1)];
      if (kRowsPerScale == 1) merge_exponents(block, row);
    }
  }

  static float decode(BlockRow at, float* values) {
    const uint8_t *block = at.block<Format>(), *exponents = block + exponents_at(at.row_in_block());
    OperandBlock::decode_fp8(block, at.row_in_block(), values);
    for (int k = 0; k < kBlockK; ++k) values[Tokens::position(k)] *= exponent_to_scale(exponents[k / kGroupK]);
    return 1;
  }

#ifdef __CUDACC__
  // A thread holds one group of each of two rows, and the other three lanes of its quad hold the rest.
  struct Fragment {
    OperandBlock::Fragment codes;
    int exponents[2];  // -1 once the group has had its pass
    bool is_in_pass[2];

    MEGAMOE_DEVICE static Fragment load(uint32_t block, int slab, int thread) {
      const uint32_t row = OperandBlock::warp_row(slab, thread) + thread % 32 / 4, own = block + thread % 4;
      return {
          OperandBlock::Fragment::load(block, slab, thread),
          {ptx::load_shared<uint8_t>(own + exponents_at(row)), ptx::load_shared<uint8_t>(own + exponents_at(row + 8))}};
    }

    // Takes each row's groups with the largest exponent that is left, and returns the two rows' scales.
    MEGAMOE_DEVICE float2 next_pass() {
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int largest = max(exponents[half], __shfl_xor_sync(~0u, exponents[half], 1));
        largest = max(max(largest, __shfl_xor_sync(~0u, largest, 2)), 0);
        is_in_pass[half] = exponents[half] == largest;
        if (is_in_pass[half]) exponents[half] = -1;
        scales[half] = exponent_to_scale(largest);
      }
      return {scales[0], scales[1]};
    }
    MEGAMOE_DEVICE bool has_passes_left() const { return (exponents[0] & exponents[1]) >= 0; }

    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4]) const {
      codes.expand(step, a);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = is_in_pass[i % 2] ? a[i] : 0;
    }
  };
#endif

 private:
  // The code of `code` / 2^shift, or -1 if there is none.
  MEGAMOE_INLINE static int shifted(Fp8 code, int shift) {
    const int exponent = code >> 3 & 15, digits = (code & 7) | (exponent ? 8 : 0);
    if (digits == 0) return code;
    if ((code & 0x7F) == 0x7F) return -1;
    if (exponent > shift) return code - (shift << 3);
    const int dropped = lesser(shift + 1 - greater(exponent, 1), 4);
    return digits & ((1 << dropped) - 1) ? -1 : (code & 0x80) | digits >> dropped;
  }

  MEGAMOE_INLINE static void merge_exponents(uint8_t* block, int row) {
    uint8_t* exponents = block + exponents_at(row);
    const int largest = greater(greater(exponents[0], exponents[1]), greater(exponents[2], exponents[3]));
    for (int g = 0; g < kGroups; ++g) {
      const int shift = largest - exponents[g];
      const auto code = [&](int i) -> Fp8& { return block[OperandBlock::fp8_at(row, g * kGroupK + i)]; };
      bool is_exact = shift > 0;
      for (int i = 0; is_exact && i < kGroupK; ++i) is_exact = shifted(code(i), shift) >= 0;
      if (!is_exact) continue;
      for (int i = 0; i < kGroupK; ++i) code(i) = shifted(code(i), shift);
      exponents[g] = largest;
    }
  }
};

struct Mxfp8 : Mxfp8Layout<Mxfp8, 1> {
  static constexpr Encoding kId{3};
  static constexpr const char* kName = "mxfp8";
};

struct Mxfp8Tiles : Mxfp8Layout<Mxfp8Tiles, kGroupK> {
  static constexpr Encoding kId{4};
  static constexpr const char* kName = "mxfp8_tiles";
};

}  // namespace megamoe
