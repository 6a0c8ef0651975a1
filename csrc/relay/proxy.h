// The team that speaks for ranks on other nodes: it writes the words and raises the flags that they would.
#pragma once

#include "relay/header.h"

namespace megamoe::relay {

template <class Station>
class Proxy {
  using Memory = typename Station::Memory;
  using Team = typename Station::Team;

 public:
  MEGAMOE_INLINE explicit Proxy(Station& at) : at_(at), rank_(at.rank) {}

  MEGAMOE_INLINE bool run() {
    const bool is_fused = at_.stamp.kind() == CallKind::kFused;
    // A fused kernel sends these same words only once it has the partners' headers, which would wait for them.
    if (is_fused) at_.protocol().send_identity(at_.team, at_.call.identity_source);
    return for_each_hop([&](int hop) { return send_header(at_, hop); }) &&
           for_each_hop([&](int hop) { return receive_header(at_, hop); }) && follow_tokens() &&
           follow_experts(is_fused) && for_each_hop([&](int hop) { return raise_done_for(hop); });
  }

 private:
  template <class Run>
  MEGAMOE_INLINE bool for_each_hop(Run run) const {
    for (int hop = 1; hop < at_.layout.num_nodes; ++hop)
      if (!run(hop)) return false;
    return true;
  }

  // Raises each partner's `ready` on every rank of this node, again after each phase that arrives on its own.
  MEGAMOE_INLINE bool follow_tokens() const {
    for (int step = Step::of_phase(kFirstPhase); step <= Step::kAllTokens;) {
      int slowest = Step::kAllTokens;
      for (int hop = 1; hop < at_.layout.num_nodes; ++hop) {
        const int reached = await_step(hop, step, WaitSite::kPeerReady);
        if (reached < step) return false;
        raise(at_.stamp.after_phase(Step::last_phase_in(reached)).bits,
              [&](int place) { return rank_.on(at_.neighbour(place), rank_.layout.ready_flags) + at_.partner(hop); });
        slowest = lesser(slowest, reached);
      }
      step = slowest + 1;
    }
    return true;
  }

  // On this rank alone, for every rank of the partner's node.
  MEGAMOE_INLINE bool raise_done_for(int hop) const {
    if (await_step(hop, Step::kResults, WaitSite::kPeerDone) < Step::kResults) return false;
    uint32_t* flags = rank_.own(rank_.layout.done_flags) + at_.layout.first_of_node(at_.partner(hop));
    raise(at_.stamp.bits, [&](int place) { return flags + place; });
    return true;
  }

  // Returns the step that all the partner's carriers have reached, which is less than `step` if the wait failed.
  MEGAMOE_INLINE int await_step(int hop, int step, WaitSite site) const {
    const int num_carriers = at_.call.num_carriers(), share = ceil_div(num_carriers, Team::kSize);
    const int count = clamped(num_carriers - at_.team.lane() * share, 0, share);
    uint64_t* words = at_.signals(hop).steps + (count > 0 ? at_.team.lane() * share : 0);
    uint64_t least = at_.step_word(Step::kResults);
    const bool is_reached = count == 0 || at_.wait(site, [&] {
      least = at_.step_word(Step::kResults);
      // A fixed number of fetches, so that all are in flight at once.
      MEGAMOE_UNROLLED
      for (int i = 0; i < ceil_div(kMaxTeams - 1, Team::kSize); ++i)
        least = lesser(least, at_.link.fetch(words + lesser(i, count - 1)));
      at_.pass_on_alert();
      return PollResult{least >= at_.step_word(step) && at_.link.have_reached(words, count, least), 0,
                        at_.partner(hop)};
    });
    return at_.team.all(is_reached) ? -at_.team.max(-int(least - at_.step_word(0))) : 0;
  }

  // Tells the node's carriers how many of this rank's experts have ended, whenever it would wait for the next.
  // They hear of the last ones by its `done`.
  MEGAMOE_INLINE bool follow_experts(bool is_fused) const {
    announce_experts_done(0);
    int rows_left = at_.call.has_shared ? at_.call.routing.num_tokens : 0;
    for (int expert = 0, tile = 0; is_fused && expert < at_.shape.local_experts; ++expert) {
      const int num_rows = await_rows_of(expert);
      if (num_rows < 0) return false;
      if ((rows_left += num_rows) > 0 && tile > 0) announce_experts_done(expert);
      while (rows_left > 0) {
        const int rows_pushed = await_tiles(tile);
        if (rows_pushed <= 0) return rows_pushed == 0;
        rows_left -= rows_pushed;
      }
    }
    return true;
  }

  // From all ranks together. Negative if the wait failed.
  MEGAMOE_INLINE int await_rows_of(int expert) const {
    bool is_whole = true;
    uint32_t rows = 0;
    for (int source = at_.team.lane(); source < at_.shape.num_ranks; source += Team::kSize) {
      const uint64_t* words = at_.route_offset(rank_.index, source, expert);
      uint64_t begin = 0, end = 0;
      is_whole &= at_.wait_for_word(words, source, begin) && at_.wait_for_word(words + 1, source, end);
      rows += end - begin;
    }
    return at_.team.all(is_whole) ? sum(rows) : -1;
  }

  // Waits for `tile`, and moves it past those that are pushed too. Returns their rows: 0 if the whole call is done
  // instead, and less if the wait failed.
  MEGAMOE_INLINE int await_tiles(int& tile) const {
    const auto is_pushed = [&](int index) {
      return index < max_tiles(at_.shape) && Memory::acquire_local(at_.protocol().progress(index, Progress::kPushed)) ==
                                                 uint32_t(ceil_div(at_.shape.hidden, int(kBlockRows)));
    };
    const bool is_reached = at_.await(WaitSite::kPeerDone, [&] {
      const uint32_t done = Memory::load_relaxed(rank_.own(rank_.layout.done_flags) + rank_.index);
      return PollResult{is_pushed(tile) || done == at_.stamp.bits, done, rank_.index};
    });
    if (!is_reached) return -1;
    const int own = tile + at_.team.lane();
    tile = -at_.team.max(is_pushed(own) ? -(tile + Team::kSize) : -own);
    const uint32_t rows = own < tile ? Memory::load_relaxed(at_.protocol().progress(own, Progress::kPulled)) : 0;
    at_.team.sync();
    return sum(rows);
  }

  MEGAMOE_INLINE int sum(uint32_t value) const { return at_.team.max(at_.team.sum_before(value, INT32_MAX) + value); }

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

  Station& at_;
  const Rank& rank_;
};

}  // namespace megamoe::relay
