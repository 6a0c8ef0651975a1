// The teams that send: this rank's tokens to its partners, and then this node's results for the partners' tokens.
#pragma once

#include "relay/station.h"

namespace megamoe::relay {

template <class Memory, class Team, class Link>
class Carrier {
 public:
  MEGAMOE_INLINE Carrier(const Call& call, Link& link, int index, int count)
      : at_(call, link, index), shape_(call.rank.shape), index_(index), count_(count) {}

  MEGAMOE_INLINE void run() {
    const int num_nodes = at_.layout.num_nodes;
    bool is_healthy = at_.await_own_ready();
    // A fused kernel sends these same words only once it has the partners' headers, which would wait for them.
    if (is_healthy && index_ == 0 && at_.stamp.kind() == CallKind::kFused)
      at_.protocol().send_identity(at_.team, at_.call.identity_source);
    for (int hop = 1; is_healthy && hop < num_nodes; ++hop) is_healthy = send_tokens(hop);
    for (int hop = 1; is_healthy && hop < num_nodes; ++hop) is_healthy = await_tokens(hop);
    is_healthy = is_healthy && send_results();
    if (at_.leads()) at_.state.bytes_sent += bytes_sent_;
    at_.leave(is_healthy);
  }

 private:
  // Of a rank's routes. After a failed wait the words may be anything.
  struct Range {
    int begin, end;
  };
  MEGAMOE_INLINE Range range_of(uint64_t first_word, uint64_t last_word) const {
    return {clamped(int(first_word), 0, shape_.max_slots()), clamped(int(last_word), 0, shape_.max_slots())};
  }
  MEGAMOE_INLINE int slot_of(Route route) const { return clamped(route.slot, 0, shape_.max_slots() - 1); }

  template <class T>
  MEGAMOE_INLINE void put(T* to, const T* from, size_t count, int hop) {
    if (count == 0) return;
    at_.link.put(to, from, count * sizeof(T), hop);
    bytes_sent_ += count * sizeof(T);
  }

  MEGAMOE_INLINE void signal(int hop, uint64_t Signals::* signal) {
    at_.team.sync();
    if (at_.leads()) {
      at_.link.fence();
      at_.link.add(&(at_.signals(at_.layout.back(hop)).*signal), hop);
    }
    at_.team.sync();
    bytes_sent_ += sizeof(uint64_t);
  }

  // Where this rank's kernel leaves word `index` of the header for a node.
  MEGAMOE_INLINE const uint64_t* word_to_send(int hop, int index) const {
    const int own = at_.rank.index, per_rank = shape_.local_experts + 1;
    if (index >= at_.layout.offset_words)
      return at_.protocol().identity_words(own, own) + index - at_.layout.offset_words;
    const int peer = at_.layout.first_of_node(at_.partner(hop)) + index / per_rank;
    return at_.protocol().route_offsets(peer) + own * per_rank + index % per_rank;
  }

  // Each lane may ask for another.
  MEGAMOE_INLINE bool await_word(int hop, int index, uint64_t& word) const {
    return Watchdog<Memory>(at_.rank).wait(WaitSite::kPeerRouting, at_.stamp.bits, [&] {
      word = Memory::load_relaxed(word_to_send(hop, index));
      return PollResult{word >> 32 == at_.stamp.bits, uint32_t(word >> 32), at_.rank.index};
    });
  }

  MEGAMOE_INLINE bool send_header(int hop, Range routes) {
    const Layout& layout = at_.layout;
    const BufferLayout& own = at_.rank.layout;
    uint64_t* header = at_.header(layout.headers_out, hop);
    bool is_whole = true;
    for (int index = at_.team.lane(); index < layout.header_words; index += Team::kSize)
      is_whole &= await_word(hop, index, header[index]);
    if (!at_.team.all(is_whole)) return false;
    const int back = layout.back(hop), num_routes = greater(routes.end - routes.begin, 0);
    put(at_.header(layout.headers_in, back), header, layout.header_words, hop);
    put(at_.mirror(back, own.routes) + routes.begin, at_.rank.own(own.routes) + routes.begin, num_routes, hop);
    put(at_.mirror(back, own.outbox_scales), at_.rank.own(own.outbox_scales), num_routes ? at_.call.num_tokens : 0,
        hop);
    return true;
  }

  // The routes are sorted by expert, so a node's are one range. A token goes with the first of them that is taken.
  MEGAMOE_INLINE bool send_tokens(int hop) {
    const Rank& rank = at_.rank;
    uint64_t first, last;
    if (!at_.team.all(await_word(hop, 0, first) && await_word(hop, at_.layout.offset_words - 1, last))) return false;
    const Range routes = range_of(first, last);
    if (index_ == 0 && !send_header(hop, routes)) return false;
    uint64_t* last_sent = rank.own(at_.layout.last_sent) + size_t(hop - 1) * shape_.max_tokens;
    for (int route = routes.begin + index_; route < routes.end; route += count_) {
      const int token = slot_of(rank.own(rank.layout.routes)[route]) / shape_.topk;
      if (!at_.team.all(!at_.leads() || at_.link.exchange(last_sent + token, at_.number) != at_.number)) continue;
      const size_t row = size_t(token) * at_.call.token_bytes;
      put(at_.mirror(at_.layout.back(hop), rank.layout.outbox) + row, rank.own(rank.layout.outbox) + row,
          at_.call.token_bytes, hop);
    }
    signal(hop, &Signals::tokens);
    return true;
  }

  // By the proxy's flag, not the partner's signal: `results` lets the partner overwrite the header that it reads.
  MEGAMOE_INLINE bool await_tokens(int hop) const {
    return at_.await(WaitSite::kPeerReady, [&] {
      const uint32_t ready = Memory::acquire_from_peer(at_.rank.own(at_.rank.layout.ready_flags) + at_.partner(hop));
      return PollResult{at_.stamp.is_reached_by({ready}), ready, at_.partner(hop)};
    });
  }

  // Until a rank of this node has pushed the results of its first `count` experts, or is done if there is no count.
  MEGAMOE_INLINE bool await_results(int hop, int place, int count = 0) const {
    const int owner = at_.neighbour(place);
    return at_.await(WaitSite::kPeerDone, [&] {
      const uint32_t done = Memory::acquire_from_peer(at_.mirror(hop, at_.rank.layout.done_flags) + owner);
      if (at_.stamp.is_reached_by({done}) || count == 0)
        return PollResult{at_.stamp.is_reached_by({done}), done, owner};
      const uint32_t word = Memory::acquire_from_peer(&at_.rank.own(at_.layout.experts_done)[place].value);
      return PollResult{word - at_.experts_done_word(count) <= uint32_t(shape_.local_experts - count), done, owner};
    });
  }

  MEGAMOE_INLINE bool send_results_of(int expert, int place, int hop) {
    const BufferLayout& own = at_.rank.layout;
    const auto headers = at_.stamp.kind() == CallKind::kCombine ? at_.layout.headers_kept : at_.layout.headers_in;
    const uint64_t* words = at_.header(headers, hop) + place * (shape_.local_experts + 1) + expert;
    const Range routes = range_of(words[0], words[1]);
    int route = routes.begin + (index_ + count_ - routes.begin % count_) % count_;
    if (route < routes.end && !await_results(hop, place, expert + 1)) return false;
    for (; route < routes.end; route += count_) {
      const size_t row = size_t(slot_of(at_.mirror(hop, own.routes)[route])) * shape_.hidden;
      put(at_.rank.own(own.results) + row, at_.mirror(hop, own.results) + row, shape_.hidden, hop);
    }
    return true;
  }

  // Every rank of the node runs its experts in order, and at the same time as the others.
  MEGAMOE_INLINE bool send_results() {
    const Layout& layout = at_.layout;
    for (int expert = 0; at_.stamp.kind() != CallKind::kDispatch && expert < shape_.local_experts; ++expert)
      for (int place = 0; place < layout.ranks_per_node; ++place)
        for (int hop = 1; hop < layout.num_nodes; ++hop)
          if (!send_results_of(expert, place, hop)) return false;
    for (int hop = 1; hop < layout.num_nodes; ++hop) {
      for (int place = 0; place < layout.ranks_per_node; ++place)
        if (!await_results(hop, place)) return false;
      signal(hop, &Signals::results);
    }
    return true;
  }

  Station<Memory, Team, Link> at_;
  const Shape& shape_;
  int index_, count_;
  uint64_t bytes_sent_ = 0;
};

}  // namespace megamoe::relay
