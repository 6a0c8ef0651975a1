// The scalar rules of docs/arithmetic.md that every back end shares.
// The build turns off the contraction of a * b + c, so each operation here rounds once.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace megamoe {

constexpr Bf16 kBf16Nan = 0x7FC0;

MEGAMOE_INLINE float bf16_to_float(Bf16 value) { return bits_as<float>(uint32_t(value) << 16); }

// A UE8M0 byte as 2^(byte - 127); 255 is NaN.
MEGAMOE_INLINE float exponent_to_scale(uint32_t byte) {
  return bits_as<float>(byte << 23 | (byte == 0 || byte == 255 ? 1u << 22 : 0u));
}

// The inverse, for a normal power of two.
MEGAMOE_INLINE uint8_t scale_to_exponent(float scale) { return bits_as<uint32_t>(scale) >> 23; }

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

// For block-FP8 weights, whose scale changes with each K block.
MEGAMOE_INLINE float add_k_block(float sum, float products, float scale) { return fmaf(products, scale, sum); }

// The GEMM's output before its rounding to BF16.
MEGAMOE_INLINE float apply_scales(float sum, float weight_row_scale, float token_scale) {
  return sum * weight_row_scale * token_scale;
}

// `factor` is 1, or the token's routing weight for the second GEMM, whose input already has it.
MEGAMOE_INLINE float add_bias(float output, float bias, float factor) { return fmaf(bias, factor, output); }

constexpr float kNoBias = -0.0f;  // Adding it changes no bits.

}  // namespace megamoe
