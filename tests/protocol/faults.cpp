// Built without the sanitizer, so that nothing here orders the threads in its eyes.
#include "faults.h"

#include <atomic>
#include <chrono>
#include <random>
#include <thread>
#include <vector>

using namespace megamoe;

namespace {

std::string chosen_fault, chosen_word;
std::atomic<unsigned> next_seed;
std::vector<const Rank*> ranks;
std::atomic<uint32_t> stamps[kMaxRanks];

std::string word_at(const Rank& rank, const void* address) {
  const BufferLayout& layout = rank.layout;
  const auto within = [&](const void* begin, const void* end) { return begin <= address && address < end; };
  if (within(rank.own(layout.route_offsets), rank.own(layout.ready_flags))) return "offsets";
  if (within(rank.own(layout.ready_flags), rank.own(layout.done_flags))) return "ready";
  if (within(rank.own(layout.done_flags), rank.own(layout.aborted_rank))) return "done";
  const Control& control = *rank.own(layout.control);
  if (address == &control.inputs_finished) return "inputs_finished";
  if (address == &control.transfers_finished) return "transfers_finished";
  if (address == &control.workers_exited) return "workers_exited";
  if (!within(rank.own(layout.progress), rank.own(layout.token_scales))) return "";
  const size_t offset = uintptr_t(address) - uintptr_t(rank.own(layout.progress));
  const char* names[] = {"pulled", "activated", "restaged", "pushed"};
  static_assert(std::size(names) == int(Progress::kCount));
  return names[offset % sizeof(TileProgress) / sizeof(uint32_t)];
}

// The rank that owns the word, if this fault was chosen for it.
const Rank* victim(const char* fault, const void* address) {
  if (chosen_fault != fault) return nullptr;
  for (const Rank* rank : ranks)
    if (word_at(*rank, address) == chosen_word) return rank;
  return nullptr;
}

void delay() {
  thread_local std::mt19937 chance(next_seed++);
  const unsigned draw = chance() % 1024;
  if (draw < 64) std::this_thread::sleep_for(std::chrono::microseconds(chance() % (draw < 4 ? 20'000 : 300)));
}

int weakened(int order, const void* address) {
  if (victim("release", address))
    return order == __ATOMIC_ACQ_REL || order == __ATOMIC_ACQUIRE ? __ATOMIC_ACQUIRE : __ATOMIC_RELAXED;
  if (victim("acquire", address))
    return order == __ATOMIC_ACQ_REL || order == __ATOMIC_RELEASE ? __ATOMIC_RELEASE : __ATOMIC_RELAXED;
  return order;
}

}  // namespace

void faults::inject(const std::string& fault, const std::string& word, unsigned seed) {
  chosen_fault = fault;
  chosen_word = word;
  next_seed = seed << 16;
}

void faults::watch(const Rank& rank) { ranks.push_back(&rank); }

void faults::announce(const Rank& rank, CallKind kind) {
  stamps[rank.index] = Stamp::of(rank.own(rank.layout.control)->calls_ended.value + 1, kind).bits;
  delay();
}

extern "C" {

uint32_t __real___tsan_atomic32_load(const uint32_t*, int);
uint64_t __real___tsan_atomic64_load(const uint64_t*, int);
void __real___tsan_atomic32_store(uint32_t*, uint32_t, int);
void __real___tsan_atomic64_store(uint64_t*, uint64_t, int);
uint32_t __real___tsan_atomic32_fetch_add(uint32_t*, uint32_t, int);

uint32_t __wrap___tsan_atomic32_load(const uint32_t* word, int order) {
  delay();
  if (const Rank* rank = victim("wait", word))
    return chosen_word == "ready" || chosen_word == "done" ? stamps[rank->index].load() : UINT32_MAX;
  return __real___tsan_atomic32_load(word, weakened(order, word));
}

uint64_t __wrap___tsan_atomic64_load(const uint64_t* word, int order) {
  const uint64_t value = __real___tsan_atomic64_load(word, order);
  const Rank* rank = victim("wait", word);
  return rank ? uint64_t(stamps[rank->index]) << 32 | uint32_t(value) : value;
}

void __wrap___tsan_atomic32_store(uint32_t* word, uint32_t value, int order) {
  delay();
  __real___tsan_atomic32_store(word, value, weakened(order, word));
}

void __wrap___tsan_atomic64_store(uint64_t* word, uint64_t value, int order) {
  delay();
  __real___tsan_atomic64_store(word, value, order);
}

uint32_t __wrap___tsan_atomic32_fetch_add(uint32_t* word, uint32_t value, int order) {
  delay();
  const uint32_t before = __real___tsan_atomic32_fetch_add(word, value, weakened(order, word));
  delay();
  return before;
}

}  // extern "C"
