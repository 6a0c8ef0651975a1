// Arithmetic on pairs of BF16 values, which have their first value in the low bits. Each operation rounds once.
#pragma once

#include <cuda_bf16.h>

#include "ptx/convert.cuh"

namespace megamoe::ptx {

MEGAMOE_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

MEGAMOE_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

MEGAMOE_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// One value of a pair, as both. It costs no instruction as an operand of those above.
MEGAMOE_DEVICE uint32_t twice(uint32_t pair, int index) {
  const auto values = bits_as<__nv_bfloat162>(pair);
  return bits_as<uint32_t>(index ? __high2bfloat162(values) : __low2bfloat162(values));
}

// value & mask | bits, in one instruction. The compiler takes two when both are constants.
MEGAMOE_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

}  // namespace megamoe::ptx
