// Copies of 16 bytes from global to shared memory, which a thread awaits in the order of its groups.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

// Unless it `reads`, it writes zeros.
MEGAMOE_DEVICE void copy_async(uint32_t to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(reads ? 16 : 0) : "memory");
}

MEGAMOE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Arrives at an mbarrier once all of this thread's copies so far are done.
MEGAMOE_DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

template <int kGroupsLeft>
MEGAMOE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

}  // namespace megamoe::ptx
