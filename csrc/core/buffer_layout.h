// A rank's memory: the symmetric part, which peers map, and the scratch, which they do not.
// Both start as zeros. The layout is written here once; Python asks for it.
#pragma once

#include "core/identity.h"
#include "core/shape.h"

namespace megamoe {

// One slot, in its home rank's list sorted by expert.
struct alignas(8) Route {
  int slot;
  float weight;
};

// How far a tile has come. Each count only rises during a call.
enum class Progress : int {
  kPulled,     // rows
  kActivated,  // weight blocks of GEMM 1
  kRestaged,   // rows
  kPushed,     // weight blocks of GEMM 2
  kCount
};

// A ticket of kWorkers only counts the workers that have entered.
enum class Queue : int { kWorkers, kInputs, kTransfers, kRestages, kGemms, kHeadPulls, kCount };

// Each has a cache line to itself, so that polling one does not slow the others.
struct alignas(128) Counter {
  uint32_t value;
};

struct Control {
  Counter calls_ended;
  Counter failed;
  Counter placement_digest;  // left for a call by the PlaceCall before it
  // The rest are zero between calls.
  Counter tickets[int(Queue::kCount)];
  Counter inputs_finished;
  Counter transfers_finished;
  Counter workers_exited;
};

struct alignas(32) TileProgress {
  uint32_t counts[int(Progress::kCount)];
};

// What peers would write, for a call that has one rank and one expert.
struct SoloFlags {
  uint64_t route_offsets[2 * (2 + Identity::kWords)];
  Counter ready, done, aborted_rank;
};

enum class Space { kSymmetric, kScratch };

template <class T, Space>
struct Region {
  size_t offset;
};

template <Space kSpace>
class Arena {
 public:
  template <class T>
  Region<T, kSpace> take(size_t rows, size_t columns = 1) {
    const size_t offset = size_;
    size_ += round_up<size_t>(rows * columns * sizeof(T), 256);
    return {offset};
  }
  size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

struct BufferLayout {
  template <class T>
  using Symmetric = Region<T, Space::kSymmetric>;
  template <class T>
  using Scratch = Region<T, Space::kScratch>;

  // The small regions come first, so that a call can prefetch them together.
  // Written by peers: [call parity][source rank][local expert + 1], then identities, [call parity][source rank][word].
  Symmetric<uint64_t> route_offsets;
  Symmetric<uint32_t> ready_flags;   // [peer], written by peers
  Symmetric<uint32_t> done_flags;    // [peer], written by peers
  Symmetric<uint32_t> aborted_rank;  // 1 + a rank that gave up a wait, written by peers
  Symmetric<uint64_t> nonces;        // [peer], written by peers at set-up
  Symmetric<SoloFlags> solo_flags;   // see Rank::alone()
  Symmetric<float> outbox_scales;    // read by peers
  Symmetric<Route> routes;           // read by peers
  Symmetric<uint8_t> outbox;         // [token][H], staged, read by peers
  Symmetric<Bf16> results;           // [slot][H], written by peers
  // Filled by the caller of fp8_fp4_mega_moe.
  Symmetric<uint8_t> x;
  Symmetric<uint32_t> x_sf;
  Symmetric<int64_t> topk_idx;
  Symmetric<float> topk_weights;

  Scratch<Control> control, solo_control;
  Scratch<TileProgress> progress;
  // The ring, a row for each row in flight.
  Scratch<float> token_scales;
  Scratch<float> routing_weights;
  Scratch<Home> homes;
  Scratch<float> activation_scales;
  Scratch<uint8_t> tokens;
  Scratch<Fp8> activations;               // [row][widest padded I], as GEMM 1 leaves those with scales
  Scratch<uint8_t> activation_exponents;  // [row][widest padded I / 32]
  Scratch<uint8_t> staged_activations;

  int ring_rows;
  size_t symmetric_bytes;
  size_t scratch_bytes;
};

MEGAMOE_INLINE int max_tiles(const Shape& s) { return s.max_rows_with_shared() / kLeastTileRows + s.local_experts + 1; }

// Several times a balanced call's rows, so that most calls never wrap, but within a fixed budget.
inline int default_ring_rows(const Shape& s) {
  constexpr int kBudgetBytes = 108 << 20, kLeastRows = 8 * kMaxTileRows;
  const int affordable = kBudgetBytes / ((s.hidden + 2 * s.widest_intermediate) * s.value_bytes);
  const int rows = greater(lesser(4 * s.max_slots(), affordable), kLeastRows);
  return round_up(lesser(rows, s.max_rows_with_shared()), kMaxTileRows);
}

// `ring_rows` is a positive multiple of kMaxTileRows.
inline BufferLayout make_layout(const Shape& s, int ring_rows) {
  Arena<Space::kSymmetric> symmetric;
  Arena<Space::kScratch> scratch;
  const size_t rows = ring_rows + kMaxTileRows, hidden = padded_k(s.hidden);
  const size_t intermediate = padded_k(s.widest_intermediate);
  return {.route_offsets = symmetric.take<uint64_t>(2 * s.num_ranks, s.local_experts + 1 + Identity::kWords),
          .ready_flags = symmetric.take<uint32_t>(s.num_ranks),
          .done_flags = symmetric.take<uint32_t>(s.num_ranks),
          .aborted_rank = symmetric.take<uint32_t>(1),
          .nonces = symmetric.take<uint64_t>(s.num_ranks),
          .solo_flags = symmetric.take<SoloFlags>(1),
          .outbox_scales = symmetric.take<float>(s.max_tokens),
          .routes = symmetric.take<Route>(s.max_slots()),
          .outbox = symmetric.take<uint8_t>(s.max_tokens, hidden * s.value_bytes),
          .results = symmetric.take<Bf16>(s.max_slots(), s.hidden),
          .x = symmetric.take<uint8_t>(s.max_tokens, s.hidden * s.value_bytes),
          .x_sf = symmetric.take<uint32_t>(s.max_tokens, k_blocks_in(s.hidden)),
          .topk_idx = symmetric.take<int64_t>(s.max_slots()),
          .topk_weights = symmetric.take<float>(s.max_slots()),
          .control = scratch.take<Control>(1),
          .solo_control = scratch.take<Control>(1),
          .progress = scratch.take<TileProgress>(max_tiles(s)),
          .token_scales = scratch.take<float>(rows),
          .routing_weights = scratch.take<float>(rows),
          .homes = scratch.take<Home>(rows),
          .activation_scales = scratch.take<float>(rows),
          .tokens = scratch.take<uint8_t>(rows, hidden * s.value_bytes),
          .activations = scratch.take<Fp8>(rows, intermediate),
          .activation_exponents = scratch.take<uint8_t>(rows, intermediate / kGroupK),
          .staged_activations = scratch.take<uint8_t>(rows, intermediate * s.value_bytes),
          .ring_rows = ring_rows,
          .symmetric_bytes = symmetric.size(),
          .scratch_bytes = scratch.size()};
}

}  // namespace megamoe
