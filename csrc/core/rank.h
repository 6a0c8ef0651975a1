// What stays fixed for the life of one rank's buffer.
#pragma once

#include "core/buffer_layout.h"
#include "core/staged_layout.h"
#include "core/status.h"

namespace megamoe {

// Where pulled rows go.
struct Inbox {
  StagedRows tokens;
  float* routing_weights;
  Home* homes;
};

struct Rank {
  Shape shape;
  BufferLayout layout;
  int index;
  int num_workers;  // blocks on the GPU
  bool has_relay;   // that carries its traffic to and from other nodes
  uint64_t timeout_ns;
  Status* status;
  // The outbox and the result slots, as peers use them. A benchmark points these at host memory, for a slow link.
  BufferLayout::Symmetric<uint8_t> pulled;
  BufferLayout::Symmetric<Bf16> pushed;
  std::byte* scratch;
  std::byte* symmetric[kMaxRanks];

  template <class T>
  MEGAMOE_INLINE T* on(int peer, Region<T, Space::kSymmetric> region) const {
    return reinterpret_cast<T*>(symmetric[peer] + region.offset);
  }
  template <class T>
  MEGAMOE_INLINE T* own(Region<T, Space::kSymmetric> region) const {
    return on(index, region);
  }
  template <class T>
  MEGAMOE_INLINE T* own(Region<T, Space::kScratch> region) const {
    return reinterpret_cast<T*>(scratch + region.offset);
  }

  // Ids that another stream changes during a call could lead past the end.
  MEGAMOE_INLINE void place_route(int position, Route route) const {
    own(layout.routes)[lesser(position, shape.max_slots() - 1)] = route;
  }

  template <class Tokens>
  MEGAMOE_INLINE uint8_t* outbox_row(int token) const {
    return own(layout.outbox) + size_t(token) * staged_bytes<Tokens>(shape.hidden);
  }
  template <class Tokens>
  MEGAMOE_INLINE const uint8_t* pulled_row(int peer, int token) const {
    return on(peer, pulled) + size_t(token) * staged_bytes<Tokens>(shape.hidden);
  }
  MEGAMOE_INLINE Bf16* result_row(Home home) const { return row_in(layout.results, home); }
  MEGAMOE_INLINE Bf16* pushed_row(Home home) const { return row_in(pushed, home); }
  // After a failed wait a home may be anything.
  MEGAMOE_INLINE Bf16* row_in(BufferLayout::Symmetric<Bf16> slots, Home home) const {
    const uint32_t slot = lesser(home.slot(), shape.max_slots() - 1);
    return on(lesser(home.rank(), shape.num_ranks - 1), slots) + size_t(slot) * uint32_t(shape.hidden);
  }
  MEGAMOE_INLINE bool exists(Home home) const {
    return home.rank() < shape.num_ranks && home.slot() < shape.max_slots();
  }

  // The index of a ring row's group in `activation_exponents`, and of its 32 codes in `activations`.
  MEGAMOE_INLINE size_t activation_group(int row, int group) const {
    return size_t(row) * (uint32_t(padded_k(shape.widest_intermediate)) / kGroupK) + group;
  }
  MEGAMOE_INLINE Inbox ring_inbox(int capacity) const {
    return {{own(layout.tokens), own(layout.token_scales), capacity}, own(layout.routing_weights), own(layout.homes)};
  }
  MEGAMOE_INLINE StagedRows ring_staged_activations(int capacity) const {
    return {own(layout.staged_activations), own(layout.activation_scales), capacity};
  }

  // For a call of one expert on this rank's own tokens, in which no peer takes part. It has flags and counters of its
  // own. The rest is free to borrow: between calls, no peer touches it until this rank raises `ready`.
  Rank alone(int intermediate) const {
    Rank solo = *this;
    solo.shape.num_ranks = solo.shape.num_experts = solo.shape.local_experts = solo.shape.topk = 1;
    solo.shape.intermediate = intermediate;
    solo.index = 0;
    solo.has_relay = false;
    solo.symmetric[0] = symmetric[index];
    solo.pulled = layout.outbox;
    solo.pushed = layout.results;
    const size_t flags = layout.solo_flags.offset;
    solo.layout.route_offsets = {flags + offsetof(SoloFlags, route_offsets)};
    solo.layout.ready_flags = {flags + offsetof(SoloFlags, ready)};
    solo.layout.done_flags = {flags + offsetof(SoloFlags, done)};
    solo.layout.aborted_rank = {flags + offsetof(SoloFlags, aborted_rank)};
    solo.layout.control = layout.solo_control;
    return solo;
  }
};

}  // namespace megamoe
