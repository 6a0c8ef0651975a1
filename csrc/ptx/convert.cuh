// Conversions and byte shuffles. Pairs have their first value in the low bits.
#pragma once

#include <cuda_fp16.h>

#include "core/portable.h"

namespace megamoe::ptx {

MEGAMOE_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

MEGAMOE_DEVICE uint32_t to_bf16_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

MEGAMOE_DEVICE float2 from_bf16_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

MEGAMOE_DEVICE uint32_t to_fp8_quad(float a, float b, float c, float d) {
  uint32_t quad;
  asm("{.reg .b16 low, high;"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(quad)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return quad;
}

// Volatile, so that two passes over the same codes convert twice rather than hold twice the registers.
MEGAMOE_DEVICE void from_fp8_quad(uint32_t quad, __half2& first, __half2& second) {
  uint32_t low, high;
  asm volatile(
      "{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(low), "=r"(high)
      : "r"(quad));
  first = bits_as<__half2>(low);
  second = bits_as<__half2>(high);
}

}  // namespace megamoe::ptx
