// Warps of one block that work together between barriers.
#pragma once

#include "device/memory_model.cuh"
#include "ptx/barrier.cuh"

namespace megamoe {

// The first kWarps warps of a block, working together.
template <int kWarps>
struct ThreadGroup {
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kBarrier = 1;

  MEGAMOE_DEVICE static void sync() { ptx::barrier_sync(kBarrier, kThreads); }

  // The shuffle tells the compiler that a loop on the ticket does not diverge.
  MEGAMOE_DEVICE static int read(const uint32_t& ticket) { return WarpTeam().first(ticket); }

  // Thread 0 replaces a ticket in shared memory, once everyone has finished with the last.
  template <class Next>
  MEGAMOE_DEVICE static int renew(uint32_t& ticket, Next next) {
    sync();
    if (threadIdx.x == 0) ticket = next();
    sync();
    return read(ticket);
  }
};

}  // namespace megamoe
