// Tokens in E4M3 with one power-of-two scale a row, and the rules that bring a row under that scale.
#pragma once

#include <array>

#include "core/arithmetic.h"
#include "core/staged_layout.h"

namespace megamoe {

inline const std::array<float, 256> kFp8Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float magnitude = std::ldexp(float(exponent ? 8 + mantissa : mantissa), greater(exponent, 1) - 10);
    values[code] = (code & 0x7F) == 0x7F ? NAN : code & 0x80 ? -magnitude : magnitude;
  }
  return values;
}();

struct Fp8Tokens {
  using Code = Fp8;
  static constexpr TokenId kId{0};
  static constexpr const char* kName = "fp8";
  static constexpr bool kHasScales = true;

  // Each chunk takes four values from each of the block's four groups, which makes the 32 weights that one lane feeds
  // to wgmma a single scale group.
  MEGAMOE_INLINE static constexpr int position(int k) {
    return k % kGroupK / 4 * kChunkBytes + k / kGroupK * 4 + k % 4;
  }

  static float decode(Code code) { return kFp8Values[code]; }
};

// The least power of two that brings `largest` within E4M3's 448. The floor of 2^-126 keeps the
// scale and its inverse normal, so that zero and tiny rows stay finite.
struct Fp8Scale {
  uint32_t exponent;

  MEGAMOE_INLINE static Fp8Scale covering(float largest) {
    // 448 is 1.75 * 2^8: any mantissa above 0.75 carries into the exponent.
    return {uint32_t(greater(int((bits_as<uint32_t>(largest) + 0x1FFFFF) >> 23) - 8, 1))};
  }
  MEGAMOE_INLINE float value() const { return bits_as<float>(exponent << 23); }
  MEGAMOE_INLINE float inverse() const { return bits_as<float>((254 - exponent) << 23); }
};

// `value`, or NaN if `witness` is infinite. E4M3 has no infinity, and saturating would make an ordinary number of one.
MEGAMOE_INLINE float unless_infinite(float witness, float value) { return fmaf(witness, 0, value); }

// What a group's codes are multiplied by to move them from the group's scale to the row's.
MEGAMOE_INLINE float restaging_factor(float group_scale, Fp8Scale row_scale) {
  // Only an all-zero group can need more than this, and infinity would turn its zeros into NaN.
  constexpr float kLimit = 1 << 20;
  const float factor = group_scale * row_scale.inverse();
  return unless_infinite(group_scale, fabsf(factor) > kLimit ? kLimit : factor);
}

// A scale under which a staged row is staged to the same codes again. If its largest magnitude was rounded down to 224,
// its own scale would not do: all codes would double, and the tensor cores align subnormal ones differently.
MEGAMOE_INLINE float scale_to_stage_again(float row_scale, int largest_code) {
  constexpr int kCodeOf224 = 0x76;
  return largest_code == kCodeOf224 ? row_scale * (1 + 0x1p-10f) : row_scale;
}

}  // namespace megamoe
