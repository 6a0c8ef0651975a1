// What the relay's teams share: its memory by name, and its waits. docs/protocol.md has the argument.
#pragma once

#include "core/protocol.h"
#include "relay/call.h"

namespace megamoe::relay {

// A `Link` has these. An address is this rank's own, and with a hop stands for the same place on that partner.
//   put(to, from, num_bytes, hop)   By the whole team. It may read `from` at any time until quiet().
//   put_with_signal(to, from, num_bytes, signal, value, hop)   The same. The signal follows these bytes alone.
//   fence()                         What was sent to a partner before arrives before what is sent to it after.
//   signal(signal, value, hop)
//   alert(signal, value, hop)       A signal that nothing follows.
//   fetch(signal)                   Its value, which makes nothing visible.
//   have_reached(signals, count, value)   If so, what arrived before them can be read.
//   quiet()                         Everything has arrived.
//   idle()                          Called between polls.
template <class MemoryModel, class TeamKind, class Link>
class Station {
 public:
  using Memory = MemoryModel;
  using Team = TeamKind;

  MEGAMOE_INLINE Station(const Call& call, Link& link, int index)
      : call(call),
        rank(call.rank),
        shape(call.rank.shape),
        layout(call.layout),
        link(link),
        index(index),
        number(state().calls + 1),
        stamp(Protocol<Memory>::current_call(rank, CallKind::kFused)) {}

  const Call& call;
  const Rank& rank;
  const Shape& shape;
  const Layout& layout;
  Link& link;
  const Team team = {};
  const int index;        // of this team
  const uint64_t number;  // of this call, which unlike the stamp never wraps
  Stamp stamp;            // Its kind is known once await_own_kernel() has returned.
  uint64_t bytes_sent = 0;

  MEGAMOE_INLINE Protocol<Memory> protocol() const { return {rank, stamp}; }
  MEGAMOE_INLINE bool leads() const { return team.lane() == 0; }
  MEGAMOE_INLINE int partner(int hop) const { return layout.partner(rank.index, hop); }
  MEGAMOE_INLINE int neighbour(int place) const { return layout.first_of_node(rank.index) + place; }
  MEGAMOE_INLINE Signals& signals(int hop) const { return rank.own(layout.signals)[hop - 1]; }
  MEGAMOE_INLINE uint64_t* header(Layout::Symmetric<uint64_t> headers, int hop) const {
    return rank.own(headers) + (hop - 1) * layout.header_words;
  }
  template <class T>
  MEGAMOE_INLINE T* mirror(int hop, Layout::Symmetric<T> region) const {
    return rank.on(partner(hop), region);
  }
  // Where `source` says that its routes to an expert of `owner` begin.
  MEGAMOE_INLINE uint64_t* route_offset(int owner, int source, int expert) const {
    return protocol().route_offsets(owner) + source * (shape.local_experts + 1) + expert;
  }

  MEGAMOE_INLINE uint64_t step_word(int step) const { return number * Step::kPerCall + step; }
  // A word of `experts_done`. Every call writes one, so these few bits of its number are enough.
  MEGAMOE_INLINE uint32_t experts_done_word(int count) const { return uint32_t(number) * (2 * kMaxExperts) + count; }

  // Each lane waits for itself.
  template <class Poll>
  MEGAMOE_INLINE bool wait(WaitSite site, Poll poll) const {
    return Watchdog<Memory>(rank).wait(site, stamp.bits, [&] { return link.idle(), poll(); });
  }

  // The leader polls, and the whole team hears whether it was reached.
  template <class Poll>
  MEGAMOE_INLINE bool await(WaitSite site, Poll poll) const {
    return team.all(!leads() || wait(site, poll));
  }

  // For a word that `source` stamps. Each lane may ask for another.
  MEGAMOE_INLINE bool wait_for_word(const uint64_t* address, int source, uint64_t& word) const {
    return wait(WaitSite::kPeerRouting, [&] {
      word = Memory::load_relaxed(address);
      return PollResult{word >> 32 == stamp.bits, uint32_t(word >> 32), source};
    });
  }

  // Its offsets are the first that it stamps. What needs only those runs while it stages its tokens.
  MEGAMOE_INLINE bool await_own_kernel() {
    Stamp seen = {};
    const bool has_begun = await(WaitSite::kPeerRouting, [&] {
      seen = {uint32_t(Memory::load_relaxed(route_offset(rank.index, rank.index, 0)) >> 32)};
      return PollResult{seen.number() == stamp.number() && seen.kind() != CallKind::kNone, seen.bits, rank.index};
    });
    if (has_begun) stamp = Stamp::of(stamp.number(), CallKind(team.max(int(seen.kind()))));
    return has_begun;
  }

  // For a wait on a partner: lets the watchdog see that a rank on another node has given up.
  MEGAMOE_INLINE void pass_on_alert() const {
    if (const uint32_t aborted = link.fetch(rank.own(layout.aborted_rank)))
      Memory::store_relaxed(rank.own(rank.layout.aborted_rank), aborted);
  }

  // A healthy team leaves nothing in flight. One that has failed waits for nothing, since a partner may be dead.
  MEGAMOE_INLINE void leave(bool is_healthy) const {
    team.sync();
    if (!leads()) return;
    state() = {number, state().bytes_sent + bytes_sent};
    if (is_healthy) return link.quiet();
    const uint32_t earlier = Memory::load_relaxed(rank.own(rank.layout.aborted_rank));
    for (int hop = 1; hop < layout.num_nodes; ++hop)
      link.alert(rank.own(layout.aborted_rank), earlier != 0 ? earlier : rank.index + 1, hop);
  }

 private:
  MEGAMOE_INLINE TeamState& state() const { return rank.own(layout.teams)[index]; }
};

}  // namespace megamoe::relay
