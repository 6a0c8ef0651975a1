// Ways to steer the compiler's use of registers. None changes a result.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

// For lane 0, running alone: always true. Within such a branch ptxas knows that one thread is active,
// and neither wraps each bulk copy in a loop over lanes nor pools the lanes of an atomic.
MEGAMOE_DEVICE bool elect_lane_zero() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 1; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Read again at each use, or whatever is derived from it would hold a register throughout the kernel.
MEGAMOE_DEVICE uint32_t read_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

MEGAMOE_DEVICE int opaque_zero() {
  int zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero));
  return zero;
}

// Keeps the compiler from moving a register's ordinary uses across this point.
MEGAMOE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
MEGAMOE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
MEGAMOE_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
MEGAMOE_DEVICE void pin(const uint8_t*& pointer) { asm volatile("" : "+l"(pointer)::"memory"); }

}  // namespace megamoe::ptx
