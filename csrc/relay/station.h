// What the relay's teams share: its memory by name, and its waits. docs/protocol.md has the argument.
#pragma once

#include "core/protocol.h"
#include "relay/call.h"

namespace megamoe::relay {

// A `Link` has these. An address is this rank's own, and with a hop stands for the same place on that partner.
//   put(to, from, num_bytes, hop)  by the whole team. It may read `from` at any time until quiet().
//   fence()                        What was sent to a partner before arrives before what is sent to it after.
//   add(signal, hop), set(signal, value, hop), has_reached(signal, value), fetch(signal)
//   quiet()                        Everything has arrived.
//   idle()                         Called between polls.
//   exchange(word, value)          An atomic on this rank's own memory.
template <class Memory, class Team, class Link>
class Station {
 public:
  MEGAMOE_INLINE Station(const Call& call, Link& link, int team_index)
      : call(call),
        rank(call.rank),
        layout(call.layout),
        link(link),
        state(rank.own(layout.teams)[team_index]),
        number(state.calls + 1),
        stamp(Protocol<Memory>::current_call(rank, CallKind::kFused)) {}

  const Call& call;
  const Rank& rank;
  const Layout& layout;
  Link& link;
  const Team team = {};
  TeamState& state;
  const uint64_t number;  // of this call, which unlike the stamp never wraps
  Stamp stamp;            // Its kind is known once await_own_ready() has returned.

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

  // A word of `experts_done`. Every call writes one, so these few bits of its number are enough.
  MEGAMOE_INLINE uint32_t experts_done_word(int count) const { return uint32_t(number) * (2 * kMaxExperts) + count; }

  // The leader polls, and the whole team hears whether it was reached.
  template <class Poll>
  MEGAMOE_INLINE bool await(WaitSite site, Poll poll) const {
    return team.all(!leads() || Watchdog<Memory>(rank).wait(site, stamp.bits, [&] { return link.idle(), poll(); }));
  }

  // The rank's kernel has staged its tokens and routes, and has finished with the last call's results.
  MEGAMOE_INLINE bool await_own_ready() {
    Stamp seen = {};
    const bool is_ready = await(WaitSite::kPeerReady, [&] {
      seen = {Memory::acquire_from_peer(rank.own(rank.layout.ready_flags) + rank.index)};
      return PollResult{seen.number() == stamp.number() && seen.kind() != CallKind::kNone, seen.bits, rank.index};
    });
    if (is_ready) stamp = Stamp::of(stamp.number(), CallKind(team.max(int(seen.kind()))));
    return is_ready;
  }

  // All that the partner's carriers put before they added to `signal` can then be read.
  MEGAMOE_INLINE bool await_signal(int hop, uint64_t Signals::* signal, int num_carriers, WaitSite site) const {
    return await(site, [&] {
      if (const uint32_t aborted = link.fetch(rank.own(layout.aborted_rank)))
        Memory::store_relaxed(rank.own(rank.layout.aborted_rank), aborted);
      return PollResult{link.has_reached(&(signals(hop).*signal), number * num_carriers), 0, partner(hop)};
    });
  }

  // A healthy team leaves nothing in flight. One that has failed waits for nothing, since a partner may be dead.
  MEGAMOE_INLINE void leave(bool is_healthy) const {
    team.sync();
    if (!leads()) return;
    state.calls = number;
    if (is_healthy) return link.quiet();
    const uint32_t earlier = Memory::load_relaxed(rank.own(rank.layout.aborted_rank));
    for (int hop = 1; hop < layout.num_nodes; ++hop)
      link.set(rank.own(layout.aborted_rank), earlier != 0 ? earlier : rank.index + 1, hop);
  }
};

}  // namespace megamoe::relay
