// The one bounded wait, and what happens when it is given up.
//
// From then on every wait of the rank returns at once, and its calls run to their ends on stale but
// in-range data. It raises no more flags, so no peer takes that data for a result.
#pragma once

#include "core/rank.h"

namespace megamoe {

// What one poll saw.
struct Sight {
  bool reached;
  uint32_t seen = 0;
  int peer = 0;
};

template <class Memory>
class Watchdog {
 public:
  MEGAMOE_INLINE explicit Watchdog(const Rank& rank) : rank_(rank) {}

  MEGAMOE_INLINE bool has_failed() const { return Memory::load_relaxed(failed()) != 0; }

  // Polls look() until it is reached, and returns false if it gave up instead.
  template <class Look>
  MEGAMOE_INLINE bool wait(WaitSite site, uint32_t expected, Look look) const {
    constexpr uint32_t kPollsPerGlance = 32;
    uint64_t deadline = 0;
    int quitter = -1;
    MEGAMOE_ROLLED
    for (uint32_t polls = 1;; ++polls) {
      const Sight sight = look();
      if (sight.reached) return true;
      Memory::pause(polls);
      if (polls % kPollsPerGlance != 0) continue;
      if (has_failed()) return false;
      // A review reads host memory, which a healthy call should not wait for.
      if (polls % Memory::kPollsPerReview != 0) continue;

      const bool is_remote = expects_stamp(site) && sight.peer != rank_.index;
      if (deadline == 0) deadline = Memory::now_ns() + limit_ns(site, is_remote);
      Cause cause = Memory::now_ns() < deadline ? Cause::kNone : Cause::kTimeout;
      // It counts from the next review, since what the quitter sent before may have come after this look.
      if (quitter >= 0) cause = Cause::kPeerGaveUp;
      if (is_remote) quitter = int(Memory::load_relaxed(quitter_word(rank_.index))) - 1;
      if (is_remote && Memory::load_relaxed(&rank_.status->cancelled)) cause = Cause::kCancelled;
      if (is_remote && Stamp{expected}.clashes_with({sight.seen})) cause = Cause::kOtherKindOfCall;
      if (cause == Cause::kNone) continue;
      fail(cause, {site, sight.peer, expected, sight.seen, quitter});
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
    const uint32_t earlier = Memory::load_relaxed(quitter_word(rank_.index));
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < rank_.shape.num_ranks; peer += Team::kSize)
      Memory::store_relaxed(quitter_word(peer), earlier != 0 ? earlier : uint32_t(rank_.index + 1));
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
  MEGAMOE_INLINE uint32_t* quitter_word(int peer) const { return rank_.on(peer, rank_.layout.quitter); }

  // A wait that may be held up by another lasts longer than that one, so that the cause is what is reported.
  MEGAMOE_INLINE uint64_t limit_ns(WaitSite site, bool is_remote) const {
    const uint64_t timeout = rank_.timeout_ns;
    return timeout + (!is_remote ? timeout : site == WaitSite::kPeerDone ? timeout / 8 : 0);
  }

  const Rank& rank_;
};

}  // namespace megamoe
