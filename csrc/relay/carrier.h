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
        Range routes = {};
        if (phase == first && !find_routes(hop, routes)) return false;
        if (!send_phases(hop, phase == first ? kFirstPhase : phase, phase) || !await_own_ready()) return false;
        if (routes.count > 0) send_routes(hop, routes);
        sender_.signal(hop, phase == last ? Step::kAllTokens : Step::of_phase(phase));
      }
    return true;
  }

  // The rank's kernel has staged its tokens and routes, and has finished with the last call's results.
  MEGAMOE_INLINE bool await_own_ready() {
    return is_ready_ = is_ready_ || at_.await(WaitSite::kPeerReady, [&] { return poll_ready(at_.rank.index); });
  }

  MEGAMOE_INLINE PollResult poll_ready(int source) const {
    const uint32_t ready = Memory::acquire_from_peer(at_.rank.own(own_.ready_flags) + source);
    return {at_.stamp.is_reached_by({ready}), ready, source};
  }

  // The routes are sorted by expert, so a node's are one range.
  MEGAMOE_INLINE bool find_routes(int hop, Range& routes) const {
    const int own = at_.rank.index, node = at_.layout.first_of_node(at_.partner(hop));
    const uint64_t* begin = at_.route_offset(node, own, 0);
    const uint64_t* end = at_.route_offset(node + at_.layout.ranks_per_node - 1, own, shape_.local_experts);
    uint64_t first = 0, last = 0;
    const bool is_whole = at_.team.all(at_.wait_for_word(begin, own, first) && at_.wait_for_word(end, own, last));
    routes = range_of(first, last);
    return is_whole;
  }

  MEGAMOE_INLINE void send_routes(int hop, Range routes) {
    const int back = at_.layout.back(hop);
    sender_.send_array(hop, at_.mirror(back, own_.routes) + routes.begin, at_.rank.own(own_.routes) + routes.begin,
                       routes.count);
    sender_.send_array(hop, at_.mirror(back, own_.outbox_scales), at_.rank.own(own_.outbox_scales),
                       at_.call.routing.num_tokens);
  }

  MEGAMOE_INLINE bool send_phases(int hop, int first, int last) {
    if (at_.stamp.kind() == CallKind::kCombine) return true;
    const Rows tokens{at_.mirror(at_.layout.back(hop), own_.outbox), at_.rank.own(own_.outbox), at_.call.token_bytes};
    const auto token_if_due = [&](int token) {
      const int phase = phase_of_token(token, hop);
      return last <= phase && phase <= first ? token : -1;
    };
    return sender_.send(hop, tokens, at_.call.routing.num_tokens, token_if_due, [&] { return await_own_ready(); });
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
      is_whole &= at_.wait(WaitSite::kPeerReady, [&] { return poll_ready(at_.partner(hop)); });
    return at_.team.all(is_whole);
  }

  // Every rank of the node runs its experts in order, and at the same time as the others.
  MEGAMOE_INLINE bool send_results() {
    const Layout& layout = at_.layout;
    for (int expert = 0; at_.stamp.kind() != CallKind::kDispatch && expert < shape_.local_experts; ++expert)
      for (int place = 0; place < layout.ranks_per_node; ++place)
        for (int hop = 1; hop < layout.num_nodes; ++hop)
          if (!send_results_of(expert, place, hop)) return false;
    if (!await_experts(and_done())) return false;
    for (int hop = 1; hop < layout.num_nodes; ++hop) sender_.signal(hop, Step::kResults);
    return true;
  }

  MEGAMOE_INLINE bool send_results_of(int expert, int place, int hop) {
    const auto headers = at_.stamp.kind() == CallKind::kCombine ? at_.layout.headers_kept : at_.layout.headers_in;
    const uint64_t* words = at_.header(headers, hop) + place * (shape_.local_experts + 1) + expert;
    const Range routes = range_of(words[0], words[1]);
    const Rows results{at_.rank.own(own_.results), at_.mirror(hop, own_.results), int(shape_.hidden * sizeof(Bf16))};
    const auto slot_of = [&](int i) {
      return clamped(at_.mirror(hop, own_.routes)[routes.begin + i].slot, 0, shape_.max_slots() - 1);
    };
    return sender_.send(hop, results, routes.count, slot_of, [&] { return await_experts(expert + 1); });
  }

  // As a count of experts: all of them, and then the rank's `done`.
  MEGAMOE_INLINE int and_done() const { return shape_.local_experts + 1; }

  // Until every rank of this node has pushed the results of its first `count` experts.
  MEGAMOE_INLINE bool await_experts(int count) {
    if (experts_seen_ >= count) return true;
    bool is_whole = true;
    int least = and_done();
    for (int place = at_.team.lane(); place < at_.layout.ranks_per_node; place += Station::Team::kSize) {
      int seen = 0;
      is_whole &= at_.wait(WaitSite::kPeerDone, [&] {
        const uint32_t done = Memory::acquire_from_peer(at_.rank.own(own_.done_flags) + at_.neighbour(place));
        seen = at_.stamp.is_reached_by({done}) ? and_done() : experts_announced_by(place);
        return PollResult{seen >= count, done, at_.neighbour(place)};
      });
      least = lesser(least, seen);
    }
    experts_seen_ = -at_.team.max(-least);
    return at_.team.all(is_whole);
  }

  MEGAMOE_INLINE int experts_announced_by(int place) const {
    const uint32_t word = Memory::acquire_from_peer(&at_.rank.own(at_.layout.experts_done)[place].value);
    const uint32_t count = word - at_.experts_done_word(0);
    return count <= uint32_t(shape_.local_experts) ? count : 0;
  }

  Station& at_;
  const Shape& shape_;
  const BufferLayout& own_;
  Sender<Station> sender_;
  bool is_ready_ = false;
  int experts_seen_ = 0;
};

}  // namespace megamoe::relay
