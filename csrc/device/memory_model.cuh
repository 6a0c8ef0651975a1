// The GPU's side of core/protocol.h and core/team.h.
#pragma once

#include "core/protocol.h"
#include "ptx/atomic.cuh"
#include "ptx/hints.cuh"

namespace megamoe {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupThreads = 4 * kWarpThreads;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

struct WarpTeam {
  static constexpr int kSize = kWarpThreads;

  MEGAMOE_DEVICE int lane() const { return ptx::read_thread_index() % kSize; }
  MEGAMOE_DEVICE void sync() const { __syncwarp(); }
  MEGAMOE_DEVICE int max(int value) const { return __reduce_max_sync(kWholeWarp, value); }
  MEGAMOE_DEVICE int first(int value) const { return __shfl_sync(kWholeWarp, value, 0); }

  // Also orders memory, so that what one lane acquired holds for all.
  MEGAMOE_DEVICE bool all(bool value) const {
    sync();
    return __all_sync(kWholeWarp, value);
  }

  MEGAMOE_DEVICE uint32_t sum_before(uint32_t value, uint32_t limit) const {
    MEGAMOE_ROLLED
    for (int distance = 1; distance < kSize; distance *= 2) {
      const uint32_t lower = __shfl_up_sync(kWholeWarp, value, distance);
      if (lane() >= distance) value = lesser(value + lower, limit);
    }
    value = __shfl_up_sync(kWholeWarp, value, 1);
    return lane() == 0 ? 0 : value;
  }

  template <class Run>
  MEGAMOE_DEVICE void for_each_offer(int value, Run run) const {
    MEGAMOE_ROLLED
    for (uint32_t lanes = __ballot_sync(kWholeWarp, value >= 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      run(lane, __shfl_sync(kWholeWarp, value, lane));
    }
  }
};

MEGAMOE_DEVICE int warp_index() { return WarpTeam().first(ptx::read_thread_index() / kWarpThreads); }

struct DeviceMemory {
  static constexpr uint32_t kPollsPerTimeoutCheck = 4096;  // a few milliseconds

  template <class T>
  MEGAMOE_DEVICE static T load_relaxed(const T* word) {
    return ptx::load_relaxed_sys(word);
  }
  template <class T>
  MEGAMOE_DEVICE static void store_relaxed(T* word, T value) {
    ptx::store_relaxed_sys(word, value);
  }
  MEGAMOE_DEVICE static uint32_t acquire_local(const uint32_t* word) { return ptx::load_acquire_gpu(word); }
  MEGAMOE_DEVICE static uint32_t acquire_from_peer(const uint32_t* word) { return ptx::load_acquire_sys(word); }
  MEGAMOE_DEVICE static uint32_t increment_relaxed(uint32_t* word) { return ptx::increment_relaxed_gpu(word); }
  MEGAMOE_DEVICE static void add_release(uint32_t* word, uint32_t value) { ptx::add_release_gpu(word, value); }
  MEGAMOE_DEVICE static uint32_t add_acq_rel(uint32_t* word, uint32_t value) {
    return ptx::add_acq_rel_gpu(word, value);
  }

  // One fence serves all the stores; a release store each would wait for the one before.
  template <class WordOf>
  MEGAMOE_DEVICE static void release_to_all(int count, uint32_t value, WordOf word_of) {
    ptx::fence_sys();
#pragma unroll 1
    for (int i = 0; i < count; ++i) ptx::store_relaxed_sys(word_of(i), value);
  }

  MEGAMOE_DEVICE static uint64_t now_ns() { return ptx::global_timer_ns(); }
  // A poll is a round trip to L2, which is pause enough until the wait turns out to be long.
  MEGAMOE_DEVICE static void pause(uint32_t polls) {
    if (polls > 64) __nanosleep(200);
  }
};

using DeviceProtocol = Protocol<DeviceMemory>;

}  // namespace megamoe
