// The teams that send: this rank's tokens to its partners, and then this node's results for the partners' tokens.
#pragma once

#include "relay/sender.h"

namespace megamoe::relay {

template <class Station>
class Carrier {
  using Memory = typename Station::Memory;
  using Rows = typename Sender<Station>::Rows;

 public:
  MEGAMOE_INLINE explicit Carrier(Station& at) : at_(at), shape_(at.shape), own_(at.rank.layout), sender_(at) {}

  MEGAMOE_INLINE bool run() { return send_tokens() && await_partners_tokens() && send_results(); }

 private:
  // Of a rank's routes. After a failed wait the words may be anything.
  struct Range {
    int begin, count;
  };
  MEGAMOE_INLINE Range range_of(uint64_t first_word, uint64_t last_word) const {
    const int begin = clamped(int(first_word), 0, shape_.max_slots());
    return {begin, clamped(int(last_word), begin, shape_.max_slots()) - begin};
  }

  // Every node gets a phase before any gets the next.
  MEGAMOE_INLINE bool send_tokens() {
    const int last = phase_of_expert(shape_.local_experts - 1);
    const int first = at_.call.in_phases && at_.stamp.kind() == CallKind::kFused ? kFirstPhase : last;
    for (int phase = first; phase >= last; --phase)
      for (int hop = 1; hop < at_.layout.num_nodes; ++hop) {
        if (phase == first && !send_routes(hop)) return false;
        if (at_.stamp.kind() != CallKind::kCombine) send_phases(hop, phase == first ? kFirstPhase : phase, phase);
        sender_.signal(hop, phase == last ? Step::kAllTokens : Step::of_phase(phase));
      }
    return true;
  }

  // The routes are sorted by expert, so a node's are one range.
  MEGAMOE_INLINE bool send_routes(int hop) {
    const Rank& rank = at_.rank;
    const int node = at_.layout.first_of_node(at_.partner(hop)), back = at_.layout.back(hop);
    const uint64_t* begin = at_.route_offset(node, rank.index, 0);
    const uint64_t* end = at_.route_offset(node + at_.layout.ranks_per_node - 1, rank.index, shape_.local_experts);
    uint64_t first, last;
    if (!at_.team.all(at_.wait_for_word(begin, rank.index, first) && at_.wait_for_word(end, rank.index, last)))
      return false;
    const Range routes = range_of(first, last);
    if (routes.count == 0) return true;
    sender_.send_array(hop, at_.mirror(back, own_.routes) + routes.begin, rank.own(own_.routes) + routes.begin,
                       routes.count);
    sender_.send_array(hop, at_.mirror(back, own_.outbox_scales), rank.own(own_.outbox_scales),
                       at_.call.routing.num_tokens);
    return true;
  }

  MEGAMOE_INLINE void send_phases(int hop, int first, int last) {
    const Rows tokens{at_.mirror(at_.layout.back(hop), own_.outbox), at_.rank.own(own_.outbox), at_.call.token_bytes};
    sender_.send(hop, tokens, at_.call.routing.num_tokens, [&](int token) {
      const int phase = phase_of_token(token, hop);
      return last <= phase && phase <= first ? token : -1;
    });
  }

  // Negative if the partner's node does not need it.
  MEGAMOE_INLINE int phase_of_token(int token, int hop) const {
    const int first_expert = at_.layout.first_of_node(at_.partner(hop)) * shape_.local_experts;
    int phase = -1;
    MEGAMOE_UNROLLED
    for (int choice = 0; choice < shape_.topk; ++choice) {
      const uint64_t on_node = uint64_t(at_.call.routing.id(token * shape_.topk + choice)) - first_expert;
      if (on_node < uint64_t(at_.layout.ranks_per_node * shape_.local_experts))
        phase = greater(phase, phase_of_expert(uint32_t(on_node) % shape_.local_experts));
    }
    return phase;
  }

  // By the proxy's flags, not the partners' signals: the results let a partner overwrite the header that it reads.
  MEGAMOE_INLINE bool await_partners_tokens() const {
    bool is_whole = true;
    for (int hop = 1 + at_.team.lane(); hop < at_.layout.num_nodes; hop += Station::Team::kSize)
      is_whole &= at_.wait(WaitSite::kPeerReady, [&] {
        const uint32_t ready = Memory::acquire_from_peer(at_.rank.own(own_.ready_flags) + at_.partner(hop));
        return PollResult{at_.stamp.is_reached_by({ready}), ready, at_.partner(hop)};
      });
    return at_.team.all(is_whole);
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
      sender_.signal(hop, Step::kResults);
    }
    return true;
  }

  MEGAMOE_INLINE bool send_results_of(int expert, int place, int hop) {
    const auto headers = at_.stamp.kind() == CallKind::kCombine ? at_.layout.headers_kept : at_.layout.headers_in;
    const uint64_t* words = at_.header(headers, hop) + place * (shape_.local_experts + 1) + expert;
    const Range routes = range_of(words[0], words[1]);
    const Rows results{at_.rank.own(own_.results), at_.mirror(hop, own_.results), int(shape_.hidden * sizeof(Bf16))};
    if (sender_.has_share_of(results, routes.count) && !await_results(hop, place, expert + 1)) return false;
    sender_.send(hop, results, routes.count, [&](int i) {
      return clamped(at_.mirror(hop, own_.routes)[routes.begin + i].slot, 0, shape_.max_slots() - 1);
    });
    return true;
  }

  // Until a rank of this node has pushed the results of its first `count` experts, or is done if there is no count.
  MEGAMOE_INLINE bool await_results(int hop, int place, int count = 0) const {
    const int owner = at_.neighbour(place);
    return at_.await(WaitSite::kPeerDone, [&] {
      const uint32_t done = Memory::acquire_from_peer(at_.mirror(hop, own_.done_flags) + owner);
      if (at_.stamp.is_reached_by({done}) || count == 0)
        return PollResult{at_.stamp.is_reached_by({done}), done, owner};
      const uint32_t word = Memory::acquire_from_peer(&at_.rank.own(at_.layout.experts_done)[place].value);
      return PollResult{word - at_.experts_done_word(count) <= uint32_t(shape_.local_experts - count), done, owner};
    });
  }

  Station& at_;
  const Shape& shape_;
  const BufferLayout& own_;
  Sender<Station> sender_;
};

}  // namespace megamoe::relay
