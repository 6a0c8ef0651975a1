// Stands for NVSHMEM between ranks that can in fact map each other. It takes every liberty that the manual allows:
// a put arrives late, in pieces and in any order, its source is read only then, and a signal may overtake it.
// A fence orders only its own team's operations, and only those for the same partner.
#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "cpu/memory_model.h"
#include "relay/call.h"

namespace megamoe::cpu {

class UnrulyLink {
 public:
  // A partner is named by the address of its memory.
  explicit UnrulyLink(const relay::Call& call) : call_(call), chance_(std::random_device()()) {}

  void put(void* to, const void* from, size_t num_bytes, int hop) {
    const size_t cut = chance_() % num_bytes;
    auto* target = on_partner(static_cast<std::byte*>(to), hop);
    send({target, static_cast<const std::byte*>(from), cut}, hop);
    send({target + cut, static_cast<const std::byte*>(from) + cut, num_bytes - cut}, hop);
  }
  void put_with_signal(void* to, const void* from, size_t num_bytes, uint64_t* signal, uint64_t value, int hop) {
    send({on_partner(to, hop), from, num_bytes, on_partner(signal, hop), value}, hop);
  }
  void signal(uint64_t* signal, uint64_t value, int hop) {
    send({.signal = on_partner(signal, hop), .value = value}, hop);
  }
  // No quiet follows it, so it cannot be left pending.
  void alert(uint64_t* signal, uint64_t value, int hop) { HostMemory::store_relaxed(on_partner(signal, hop), value); }

  void fence() { ++fences_; }
  void idle() { deliver_one_in(2); }
  void quiet() {
    while (!pending_.empty()) idle();
  }

  static bool have_reached(const uint64_t* signals, int count, uint64_t value) {
    return std::all_of(signals, signals + count, [&](const uint64_t& signal) {
      return HostMemory::atomic(&signal).load(std::memory_order_acquire) >= value;
    });
  }
  static uint64_t fetch(const uint64_t* signal) { return HostMemory::load_relaxed(signal); }

 private:
  // Bytes, a signal, or one and then the other.
  struct Operation {
    void* to = nullptr;
    const void* from = nullptr;
    size_t num_bytes = 0;
    uint64_t* signal = nullptr;
    uint64_t value = 0;
    int hop = 0, fences_before = 0;
  };

  template <class T>
  T* on_partner(T* own, int hop) const {
    return reinterpret_cast<T*>(call_.partners[hop] +
                                (uintptr_t(own) - uintptr_t(call_.rank.symmetric[call_.rank.index])));
  }

  void send(Operation operation, int hop) {
    operation.hop = hop, operation.fences_before = fences_;
    pending_.push_back(operation);
    if (chance_() % 32 == 0) deliver_one_in(8);
  }

  void deliver_one_in(unsigned odds) {
    std::vector<int> earliest(call_.layout.num_nodes, INT32_MAX);
    for (const Operation& each : pending_) earliest[each.hop] = lesser(earliest[each.hop], each.fences_before);
    std::ranges::shuffle(pending_, chance_);
    std::erase_if(pending_, [&](const Operation& each) {
      if (each.fences_before > earliest[each.hop] || chance_() % odds != 0) return false;
      if (each.from) memcpy(each.to, each.from, each.num_bytes);
      if (each.signal) HostMemory::atomic(each.signal).store(each.value, std::memory_order_release);
      return true;
    });
  }

  const relay::Call& call_;
  std::minstd_rand chance_;
  std::vector<Operation> pending_;
  int fences_ = 0;
};

}  // namespace megamoe::cpu
