// The scalar rules of docs/arithmetic.md that every back end shares.
// The build turns off the contraction of a * b + c, so each operation here rounds once.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace megamoe {

constexpr Bf16 kBf16Nan = 0x7FC0;

MEGAMOE_INLINE float bf16_to_float(Bf16 value) { return bits_as<float>(uint32_t(value) << 16); }

// To nearest, ties to even, as the GPU's instruction does.
MEGAMOE_INLINE Bf16 to_bf16(float value) {
  if (value != value) return kBf16Nan;
  const auto bits = bits_as<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// A UE8M0 byte as 2^(byte - 127); 255 is NaN.
MEGAMOE_INLINE float exponent_to_scale(uint32_t byte) {
  return bits_as<float>(byte << 23 | (byte == 0 || byte == 255 ? 1u << 22 : 0u));
}

// The inverse, for a normal power of two.
MEGAMOE_INLINE uint8_t scale_to_exponent(float scale) { return bits_as<uint32_t>(scale) >> 23; }

// For weights whose scale changes with each K block.
MEGAMOE_INLINE float add_k_block(float sum, float products, float scale) { return fmaf(products, scale, sum); }

// The GEMM's output before its rounding to BF16.
MEGAMOE_INLINE float apply_scales(float sum, float weight_row_scale, float token_scale) {
  return sum * weight_row_scale * token_scale;
}

// `factor` is 1, or the token's routing weight for the second GEMM, whose input already has it.
MEGAMOE_INLINE float add_bias(float output, float bias, float factor) { return fmaf(bias, factor, output); }

// A step of a token's sum. Only the shared expert's result may have a gate.
MEGAMOE_INLINE float add_result(float sum, float result, float gate = 1) { return fmaf(result, gate, sum); }

constexpr float kNoBias = -0.0f;  // Adding it changes no bits.

}  // namespace megamoe
