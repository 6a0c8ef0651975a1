// The CPU's side of core/protocol.h. Ordering is on the atomics, never on a bare fence, which
// ThreadSanitizer would not follow.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "core/protocol.h"

namespace megamoe::cpu {

struct HostMemory {
  static constexpr uint32_t kPollsPerTimeoutCheck = 32;  // about 15 milliseconds

  template <class T>
  static std::atomic_ref<T> atomic(const T* word) {
    static_assert(std::atomic_ref<T>::is_always_lock_free, "ranks are separate processes");
    return std::atomic_ref<T>(*const_cast<T*>(word));
  }

  template <class T>
  static T load_relaxed(const T* word) {
    return atomic(word).load(std::memory_order_relaxed);
  }
  template <class T>
  static void store_relaxed(T* word, T value) {
    atomic(word).store(value, std::memory_order_relaxed);
  }
  static uint32_t acquire_local(const uint32_t* word) { return atomic(word).load(std::memory_order_acquire); }
  static uint32_t acquire_from_peer(const uint32_t* word) { return acquire_local(word); }
  static uint32_t increment_relaxed(uint32_t* word) { return atomic(word).fetch_add(1, std::memory_order_relaxed); }
  static void add_release(uint32_t* word, uint32_t value) { atomic(word).fetch_add(value, std::memory_order_release); }
  static uint32_t add_acq_rel(uint32_t* word, uint32_t value) {
    return atomic(word).fetch_add(value, std::memory_order_acq_rel);
  }

  template <class WordOf>
  static void release_to_all(int count, uint32_t value, WordOf word_of) {
    for (int i = 0; i < count; ++i) atomic(word_of(i)).store(value, std::memory_order_release);
  }

  static uint64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  // There may be far more threads than cores, so a waiting one gets out of the way.
  static void pause(uint32_t polls) { std::this_thread::sleep_for(std::chrono::microseconds(lesser(polls, 50u) * 10)); }
};

using HostProtocol = Protocol<HostMemory>;

}  // namespace megamoe::cpu
