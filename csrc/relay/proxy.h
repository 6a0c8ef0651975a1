// The team that speaks for ranks on other nodes: it writes the words and raises the flags that they would.
#pragma once

#include "relay/station.h"

namespace megamoe::relay {

template <class Memory, class Team, class Link>
class Proxy {
 public:
  MEGAMOE_INLINE Proxy(const Call& call, Link& link, int num_carriers)
      : at_(call, link, num_carriers), rank_(call.rank), num_carriers_(num_carriers) {}

  MEGAMOE_INLINE void run() {
    const int num_nodes = at_.layout.num_nodes;
    bool is_healthy = at_.await_own_ready();
    if (is_healthy) announce_experts_done(0);
    for (int hop = 1; is_healthy && hop < num_nodes; ++hop) is_healthy = raise_ready_for(hop);
    if (is_healthy && at_.stamp.kind() == CallKind::kFused) is_healthy = follow_progress();
    for (int hop = 1; is_healthy && hop < num_nodes; ++hop) is_healthy = raise_done_for(hop);
    at_.leave(is_healthy);
  }

 private:
  // On every rank of this node, for one partner. Its own stamp is passed on, so a call of another kind shows.
  MEGAMOE_INLINE bool raise_ready_for(int hop) const {
    if (!at_.await_signal(hop, &Signals::tokens, num_carriers_, WaitSite::kPeerReady)) return false;
    const Layout& layout = at_.layout;
    const uint64_t* header = at_.header(layout.headers_in, hop);
    const int source = at_.partner(hop), per_rank = rank_.shape.local_experts + 1;
    for (int i = at_.team.lane(); i < layout.offset_words; i += Team::kSize) {
      if (at_.stamp.kind() == CallKind::kDispatch) at_.header(layout.headers_kept, hop)[i] = header[i];
      uint64_t* offsets = at_.protocol().route_offsets(at_.neighbour(i / per_rank));
      Memory::store_relaxed(offsets + source * per_rank + i % per_rank, header[i]);
    }
    const uint32_t their_stamp = header[0] >> 32;
    for (int i = at_.team.lane(); i < layout.ranks_per_node * Identity::kWords; i += Team::kSize) {
      uint64_t* identity = at_.protocol().identity_words(at_.neighbour(i / Identity::kWords), source);
      Memory::store_relaxed(identity + i % Identity::kWords, header[layout.offset_words + i % Identity::kWords]);
    }
    at_.team.sync();
    raise(their_stamp, [&](int place) { return rank_.on(at_.neighbour(place), rank_.layout.ready_flags) + source; });
    return true;
  }

  // On this rank alone, for every rank of the partner's node.
  MEGAMOE_INLINE bool raise_done_for(int hop) const {
    if (!at_.await_signal(hop, &Signals::results, num_carriers_, WaitSite::kPeerDone)) return false;
    uint32_t* flags = rank_.own(rank_.layout.done_flags) + at_.layout.first_of_node(at_.partner(hop));
    raise(at_.stamp.bits, [&](int place) { return flags + place; });
    return true;
  }

  MEGAMOE_INLINE void announce_experts_done(int count) const {
    const int own_place = rank_.index % at_.layout.ranks_per_node;
    raise(at_.experts_done_word(count),
          [&](int place) { return &rank_.on(at_.neighbour(place), at_.layout.experts_done)[own_place].value; });
  }

  // A kernel that has given up a wait goes on with stale data, so nothing is raised after that.
  template <class WordOf>
  MEGAMOE_INLINE void raise(uint32_t value, WordOf word_of) const {
    if (at_.leads() && !at_.protocol().has_failed()) Memory::release_to_all(at_.layout.ranks_per_node, value, word_of);
  }

  // Tells the node's carriers as each of this rank's experts ends. The kernel counts a tile's pushes only in a call
  // that goes round its ring, so the results of a smaller one leave together, once it is done.
  MEGAMOE_INLINE bool follow_progress() const {
    const Shape& shape = rank_.shape;
    const RouteTable routes{rank_.own(at_.layout.route_table), shape.local_experts + 1, 0};
    if (!at_.team.all(at_.protocol().receive_route_offsets(routes, at_.team.lane(), Team::kSize))) return false;
    int rows_left = at_.call.has_shared ? at_.call.num_tokens : 0;
    for (int expert = 0, tile = 0; expert < shape.local_experts; ++expert) {
      for (int source = 0; source < shape.num_ranks; ++source) rows_left += routes.count(source, expert);
      while (rows_left > 0) {
        int tile_rows = 0;
        if (!await_tile(tile++, tile_rows)) return false;
        if ((tile_rows = at_.team.max(tile_rows)) == 0) return true;
        rows_left -= tile_rows;
      }
      announce_experts_done(expert + 1);
    }
    return true;
  }

  // The leader gets the tile's number of rows, or 0 if the whole call is done.
  MEGAMOE_INLINE bool await_tile(int tile, int& num_rows) const {
    const uint32_t num_blocks = ceil_div(rank_.shape.hidden, int(kBlockRows));
    return at_.await(WaitSite::kPeerDone, [&] {
      const uint32_t done = Memory::acquire_from_peer(rank_.own(rank_.layout.done_flags) + rank_.index);
      if (Memory::acquire_local(at_.protocol().progress(tile, Progress::kPushed)) == num_blocks)
        num_rows = Memory::acquire_local(at_.protocol().progress(tile, Progress::kPulled));
      return PollResult{num_rows > 0 || done == at_.stamp.bits, done, rank_.index};
    });
  }

  Station<Memory, Team, Link> at_;
  const Rank& rank_;
  int num_carriers_;
};

}  // namespace megamoe::relay
