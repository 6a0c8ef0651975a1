// The codes of a block of 4-bit weights for BF16 tokens, in the order in which the tensor cores' threads want them.
//
// A thread has 16 bytes of a slab: a word for each 32 of K of its upper row, and the same of the row eight below.
// A word holds four pairs, with one code of each in either half. Pair j is K = 8j + 2 * (thread % 4) and the next.
#pragma once

#include "formats/bf16_tokens.h"
#include "formats/concepts.h"

#ifdef __CUDACC__
#include "ptx/bf16.cuh"
#include "ptx/copy.cuh"
#endif

namespace megamoe {

struct NibbleBlock {
  static constexpr int kK = kValuesPerLine<Bf16Tokens>, kRuns = kK / kGroupK;
  static constexpr uint32_t kBytes = kBlockRows * kK / 2;

  // A row and the one eight below it belong to a quad of threads. Scales lie in this order too.
  MEGAMOE_INLINE static uint32_t quad_of(uint32_t row) { return row / 16 * 8 + row % 8; }
  MEGAMOE_INLINE static uint32_t half_of(uint32_t row) { return row % 16 / 8; }
  MEGAMOE_INLINE static uint32_t place_of(uint32_t row) { return 2 * quad_of(row) + half_of(row); }

  // Packs run `run` of 32 stored codes. place(code, j) gives a code's bits in the low half of a word, as pair j's.
  template <class Format, class Place>
  MEGAMOE_INLINE static void pack_run(const PackCall& call, PackedRow at, int run, Place place) {
    const uint8_t* codes = call.codes + (call.index_of(at) * call.packed.k + run * kGroupK) / 2;
    auto* words = reinterpret_cast<uint32_t*>(call.packed.block<Format>(at.expert, at.row / kBlockRows, run / kRuns));
    for (int lane = 0; lane < 4; ++lane) {
      uint32_t word = 0;
      for (int j = 0; j < 4; ++j) word |= place(codes[4 * j + lane] & 15, j) | place(codes[4 * j + lane] >> 4, j) << 16;
      words[word_index(at.row % kBlockRows, run % kRuns, lane)] = word;
    }
  }

  // Sets each of a row's values to value_of(the half of a word that holds it, j, run).
  template <class ValueOf>
  static void decode(const uint8_t* block, int row, float* values, ValueOf value_of) {
    for (int k = 0; k < kK; ++k) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(block)[word_index(row, k / kGroupK, k % 8 / 2)];
      values[k] = value_of(word >> k % 2 * 16 & 0xFFFF, k % kGroupK / 8, k / kGroupK);
    }
  }

#ifdef __CUDACC__
  MEGAMOE_DEVICE static uint32_t quad_of(int slab, int thread) { return slab * (kSlabThreads / 4) + thread / 4; }

  struct Words {
    uint4 all;

    MEGAMOE_DEVICE static Words load(uint32_t block, int slab, int thread) {
      return {ptx::load_shared<uint4>(block + (slab * kSlabThreads + thread) * sizeof(uint4))};
    }
    // Sets the A operand of a step to pair_of(word, j, half).
    template <class PairOf>
    MEGAMOE_DEVICE void expand(int step, uint32_t (&a)[4], PairOf pair_of) const {
      const uint32_t words[2][kRuns] = {{all.x, all.y}, {all.z, all.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = pair_of(words[i % 2][step / 2], step % 2 * 2 + i / 2, i % 2);
    }
  };
#endif

 private:
  MEGAMOE_INLINE static uint32_t word_index(int row, int run, int lane) {
    return (quad_of(row) * 4 + lane) * 4 + half_of(row) * kRuns + run;
  }
};

// INT4 codes lie in a word as they are.
struct Int4Bits {
  static constexpr uint32_t kDefaultZeroPoint = 8;
  static constexpr uint32_t kPairOf128 = 0x43004300;  // A small integer in its low bits adds to it.

  MEGAMOE_INLINE static uint32_t place(uint32_t code, int j) { return code << 4 * j; }
  MEGAMOE_INLINE static int code(uint32_t bits, int j) { return bits >> 4 * j & 15; }

#ifdef __CUDACC__
  // The codes less their zero point, exactly. `offsets` is 128 more than that, twice.
  MEGAMOE_DEVICE static uint32_t levels(uint32_t word, int j, uint32_t offsets) {
    return ptx::subtract_pairs(ptx::mask_and_set(word >> 4 * j, 0x000F000F, kPairOf128), offsets);
  }
#endif
};

// E2M1 codes lie so that few instructions bring their bits to where they read as a BF16, 2^126 times too small.
struct Fp4Bits {
  static constexpr int kShortfall = 126;

  MEGAMOE_INLINE static uint32_t place(uint32_t code, int j) {
    const uint32_t sign = code >> 3, magnitude = code & 7;
    return j < 3 ? (sign << 15 | magnitude << 6) >> 3 * j : sign << 14 | magnitude >> 2 << 13 | (magnitude & 3) << 10;
  }
  MEGAMOE_INLINE static uint32_t pair(uint32_t word, int j) {
    if (j < 3) return word << 3 * j & 0x81C081C0;
    return (word << 1 & 0x80008000) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0);
  }
  // `scale` has made up the shortfall.
  static float value(uint32_t bits, int j, Bf16 scale) {
    // By a table, since the CPU is slow with subnormal numbers.
    constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const Bf16 code = pair(bits, j);
    const float magnitude = kMagnitudes[code >> 6 & 7] * 0x1p-126 * bf16_to_float(scale);
    return bf16_to_float(to_bf16(magnitude) ^ (code & 0x8000));
  }
};

}  // namespace megamoe
