// The one bounded wait, and what happens when it is given up.
//
// From then on every wait of the rank returns at once, and its calls run to their ends on stale but
// in-range data. It raises no more flags, so no peer takes that data for a result.
#pragma once

#include "core/rank.h"

namespace megamoe {

// What one poll saw.
struct PollResult {
  bool reached;
  uint32_t seen = 0;
  int peer = 0;
};

template <class Memory>
class Watchdog {
 public:
  MEGAMOE_INLINE explicit Watchdog(const Rank& rank) : rank_(rank) {}

  MEGAMOE_INLINE bool has_failed() const { return Memory::load_relaxed(failed()) != 0; }

  // Polls poll() until it is reached, and returns false if it gave up instead.
  template <class Poll>
  MEGAMOE_INLINE bool wait(WaitSite site, uint32_t expected, Poll poll) const {
    constexpr uint32_t kPollsPerFailureCheck = 32;
    uint64_t deadline = 0;
    int aborted_rank = -1;
    MEGAMOE_ROLLED
    for (uint32_t polls = 1;; ++polls) {
      const PollResult result = poll();
      if (result.reached) return true;
      Memory::pause(polls);
      if (polls % kPollsPerFailureCheck != 0) continue;
      if (has_failed()) return false;
      // This check reads host memory, which a healthy call should not wait for.
      if (polls % Memory::kPollsPerTimeoutCheck != 0) continue;

      const bool is_remote = expects_stamp(site) && result.peer != rank_.index;
      if (deadline == 0) deadline = Memory::now_ns() + limit_ns(site, is_remote);
      Cause cause = Memory::now_ns() < deadline ? Cause::kNone : Cause::kTimeout;
      // It counts from the next check, since what that rank sent before may have come after this poll.
      if (aborted_rank >= 0) cause = Cause::kPeerGaveUp;
      if (is_remote) aborted_rank = int(Memory::load_relaxed(aborted_rank_word(rank_.index))) - 1;
      if (is_remote && Memory::load_relaxed(&rank_.status->cancelled)) cause = Cause::kCancelled;
      if (is_remote && Stamp{expected}.clashes_with({result.seen})) cause = Cause::kOtherKindOfCall;
      if (cause == Cause::kNone) continue;
      fail(
          cause,
          {.site = site, .peer = result.peer, .expected = expected, .seen = result.seen, .aborted_rank = aborted_rank});
      return false;
    }
  }

  MEGAMOE_INLINE void fail(Cause cause, const Failure& failure) const { report(cause, rank_.status->failure, failure); }

  // identity_of(peer) for each of `num_ranks`, which is more than this rank's own with the collective transport.
  template <class Team, class IdentityOf>
  MEGAMOE_INLINE void require_agreement(const Team& team, int num_ranks, IdentityOf identity_of) const {
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < num_ranks; peer += Team::kSize) {
      const Disagreement pair{peer, identity_of(0), identity_of(peer)};
      if (__builtin_expect(!pair.theirs.agrees_with(pair.first), false))
        report(Cause::kDisagreement, rank_.status->disagreement, pair);
    }
    team.sync();
  }

  // Spares the peers a timeout of their own. They hear of the rank that gave up first.
  template <class Team>
  MEGAMOE_INLINE void tell_peers(const Team& team) const {
    const uint32_t earlier = Memory::load_relaxed(aborted_rank_word(rank_.index));
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < rank_.shape.num_ranks; peer += Team::kSize)
      Memory::store_relaxed(aborted_rank_word(peer), earlier != 0 ? earlier : uint32_t(rank_.index + 1));
  }

 private:
  // The first failure is the one that the host hears of.
  template <class Details>
  MEGAMOE_INLINE void report(Cause cause, Details& in_status, const Details& details) const {
    if (Memory::increment_relaxed(failed()) != 0) return;
    in_status = details;
    Memory::release_to_all(1, uint32_t(cause), [&](int) { return &rank_.status->cause; });
  }

  MEGAMOE_INLINE uint32_t* failed() const { return &rank_.own(rank_.layout.control)->failed.value; }
  MEGAMOE_INLINE uint32_t* aborted_rank_word(int peer) const { return rank_.on(peer, rank_.layout.aborted_rank); }

  // A wait that may be held up by another lasts longer than that one, so that the cause is what is reported.
  MEGAMOE_INLINE uint64_t limit_ns(WaitSite site, bool is_remote) const {
    const uint64_t timeout = rank_.timeout_ns;
    return timeout + (!is_remote ? timeout : site == WaitSite::kPeerDone ? timeout / 8 : 0);
  }

  const Rank& rank_;
};

}  // namespace megamoe
