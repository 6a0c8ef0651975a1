// Shared-memory barriers.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

MEGAMOE_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Barrier 0 is __syncthreads(). `num_threads` counts those that wait and those that only arrive.
MEGAMOE_DEVICE void barrier_arrive(int id, int num_threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

MEGAMOE_DEVICE void barrier_sync(int id, int num_threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(num_threads) : "memory");
}

// The same, and whether any of the threads passed true.
MEGAMOE_DEVICE bool barrier_any(int id, int num_threads, bool value) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(num_threads), "r"(int(value))
               : "memory");
  return any;
}

MEGAMOE_DEVICE void mbarrier_init(uint32_t barrier, int num_arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(num_arrivals) : "memory");
}

MEGAMOE_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Predicated, because a branch between wgmma instructions would split their pipeline.
MEGAMOE_DEVICE void mbarrier_arrive_if(bool arrives, uint32_t barrier) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
               "r"(int(arrives))
               : "memory");
}

MEGAMOE_DEVICE void mbarrier_arrive_expecting(uint32_t barrier, uint32_t num_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(num_bytes) : "memory");
}

MEGAMOE_DEVICE void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

MEGAMOE_DEVICE bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed;
}

// Traps once the upper word of the nanosecond timer has advanced by more than the word at `timeout`.
// The hint lets the warp sleep in the barrier unit, where a spin would take issue slots from the others.
MEGAMOE_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity, uint32_t timeout) {
  asm volatile(
      "{.reg .pred p; .reg .u32 deadline, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@p bra DONE;\n"
      "ld.shared.u32 deadline, [%2];\n"
      "mov.u32 now, %%globaltimer_hi;\n"
      "add.u32 deadline, deadline, now;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 100000;\n"
      "@p bra DONE;\n"
      "mov.u32 now, %%globaltimer_hi;\n"
      "setp.le.u32 p, now, deadline;\n"
      "@p bra AGAIN;\n"
      "trap;\n"
      "DONE:}" ::"r"(barrier),
      "r"(parity), "r"(timeout)
      : "memory");
}

}  // namespace megamoe::ptx
