// Floating-point instructions that C++ does not reach in one step.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

MEGAMOE_DEVICE float min_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

// Clips to [-limit, limit], for a positive limit.
MEGAMOE_DEVICE float clip_or_nan(float value, float limit) {
  float clipped;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(clipped) : "f"(value), "f"(limit));
  return clipped;
}

MEGAMOE_DEVICE float approximate_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

MEGAMOE_DEVICE float approximate_tanh(float value) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(value));
  return tanh;
}

MEGAMOE_DEVICE float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

}  // namespace megamoe::ptx
