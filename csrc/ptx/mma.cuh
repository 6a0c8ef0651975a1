// The warp matrix instructions of the portable main loop.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

// Four E4M3 values as two FP16 pairs, which is exact.
struct HalfQuad {
  uint32_t low, high;

  MEGAMOE_DEVICE static HalfQuad of(uint32_t codes) {
    HalfQuad quad;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(quad.low), "=r"(quad.high)
        : "r"(codes));
    return quad;
  }
};

// sums[16 x 8] += a[16 x 16] * b[8 x 16]. A lane brings the same four values of K for two rows of a, and one of b.
MEGAMOE_DEVICE void mma(float (&sums)[4], HalfQuad upper, HalfQuad lower, HalfQuad b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.low), "r"(lower.low), "r"(upper.high), "r"(lower.high), "r"(b.low), "r"(b.high));
}

// The same in BF16, with the operands in the instruction's own order.
MEGAMOE_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

}  // namespace megamoe::ptx
