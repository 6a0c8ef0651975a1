// Every flag and counter that orders work between threads or ranks, and the one bounded wait.
//
// The fused call, dispatch and combine each take one call number and follow the same outline:
// raise `ready` on every peer, move data once the peers are ready, raise `done` on every peer, and
// end only when all peers are done.
//
// After a wait runs out, every later wait returns at once and the call runs to its end on stale but
// in-range data. The rank raises no more flags, so no peer takes that data for a result.
#pragma once

#include "core/rank.h"
#include "core/route_table.h"
#include "core/schedule.h"

namespace megamoe {

// `Memory` supplies the atomics and the clock: see device/memory_model.cuh and cpu/memory_model.h.
template <class Memory>
class Protocol {
 public:
  MEGAMOE_INLINE Protocol(const Rank& rank, uint32_t call) : rank_(rank), call_(call) {}

  // Kept in device memory, so that a replayed graph advances it.
  MEGAMOE_INLINE static uint32_t current_call(const Rank& rank) {
    return rank.own(rank.layout.control)->calls_ended.value + 1;
  }

  MEGAMOE_INLINE static uint32_t draw(const Rank& rank, Queue queue) {
    return Memory::increment_relaxed(&rank.own(rank.layout.control)->tickets[int(queue)].value);
  }
  MEGAMOE_INLINE uint32_t draw(Queue queue) const { return draw(rank_, queue); }

  // Word `word` of the RouteTable-shaped list that tells each peer where its experts' routes are.
  // Each word carries the call number, so weight loads can start without a fence or a second flag.
  MEGAMOE_INLINE void send_route_offset(int word, const int* expert_offsets) const {
    const int per_rank = rank_.shape.local_experts + 1, peer = word / per_rank;
    Memory::store_relaxed(route_offsets(peer) + rank_.index * per_rank + word % per_rank,
                          uint64_t(call_) << 32 | uint32_t(expert_offsets[word - peer]));
  }

  // Pairs with send_route_offset(). Fills words first, first + stride, ... of the table.
  MEGAMOE_INLINE bool receive_route_offsets(const RouteTable& table, int first, int stride) const {
    constexpr int kBatch = 4;  // loads in flight
    const int num_words = RouteTable::num_words(rank_.shape);
    const uint64_t* inbox = route_offsets(rank_.index);
    MEGAMOE_ROLLED
    for (; first < num_words; first += kBatch * stride) {
      const bool arrived = wait(WaitSite::kPeerRouting, call_, [&] {
        uint64_t words[kBatch];
        for (int i = 0; i < kBatch; ++i)
          words[i] = Memory::load_relaxed(inbox + lesser(first + i * stride, num_words - 1));
        for (int i = 0; i < kBatch; ++i) {
          const int word = first + i * stride;
          if (word >= num_words) break;
          if (words[i] >> 32 != call_) return Sight{false, uint32_t(words[i] >> 32), word / table.words_per_rank};
          table.words[word] = uint32_t(words[i]);
        }
        return Sight{true};
      });
      if (!arrived) return false;
    }
    return true;
  }

  // Whoever finishes the last of `total` tells the peers that the routes and the outbox may be
  // read, and that the result slots may be written.
  MEGAMOE_INLINE void finish_inputs(uint32_t count, uint32_t total) const {
    if (Memory::add_acq_rel(&control().inputs_finished.value, count) + count == total) raise(rank_.layout.ready_flags);
  }

  // Whoever finishes the last of `total` tells the peers that this rank will not touch their data
  // again in this call. With a total of zero, exactly one thread must call this.
  MEGAMOE_INLINE void finish_transfers(uint32_t count, uint32_t total) const {
    if (Memory::add_acq_rel(&control().transfers_finished.value, count) + count == total)
      raise(rank_.layout.done_flags);
  }

  // Pairs with finish_inputs() on every rank.
  template <class Team>
  MEGAMOE_INLINE bool await_peers_ready(const Team& team) const {
    return await_peers(team, rank_.layout.ready_flags, WaitSite::kPeerReady);
  }

  // Pairs with finish_transfers() on every rank.
  template <class Team>
  MEGAMOE_INLINE bool await_peers_done(const Team& team) const {
    return await_peers(team, rank_.layout.done_flags, WaitSite::kPeerDone);
  }

  MEGAMOE_INLINE void advance(int tile, Progress what, uint32_t count) const {
    Memory::add_release(progress(tile, what), count);
  }

  // Pairs with advance(). `meanwhile` runs between polls, and must not block.
  template <class Meanwhile>
  MEGAMOE_INLINE void await(int tile, Progress what, uint32_t count, WaitSite site, Meanwhile meanwhile) const {
    const uint32_t* counter = progress(tile, what);
    wait(site, count, [&] {
      const uint32_t seen = Memory::acquire_local(counter);
      if (seen < count) meanwhile();
      return Sight{seen >= count, seen, rank_.index};
    });
  }

  // Pairs with the pulls, for GEMM 1, or the restaging, for GEMM 2, of the tile's rows.
  template <class Meanwhile>
  MEGAMOE_INLINE void await_operand(Layer layer, int tile, int num_rows, Meanwhile meanwhile) const {
    const bool up = layer == Layer::kUp;
    await(tile, up ? Progress::kPulled : Progress::kRestaged, num_rows,
          up ? WaitSite::kRowsPulled : WaitSite::kRowsRestaged, meanwhile);
  }

  // Pairs with finish_gemm() of the tile's GEMM 1 items.
  MEGAMOE_INLINE void await_activations(const Schedule& schedule, const Tile& tile) const {
    await(tile.index, Progress::kActivated, schedule.up.row_blocks, WaitSite::kRowsActivated, [] {});
  }

  // Pairs with finish_gemm() of the GEMM 2 items that used this ring row one lap ago.
  MEGAMOE_INLINE void await_ring_row(const Schedule& schedule, const TileTable& table, int row) const {
    if (row < schedule.ring_rows) return;
    const int previous = table.tile_of_row(row - schedule.ring_rows).index;
    await(previous, Progress::kPushed, schedule.down.row_blocks, WaitSite::kRingRowsFree, [] {});
  }

  MEGAMOE_INLINE void finish_gemm(const Schedule& schedule, Layer layer, int tile, int num_blocks) const {
    if (layer == Layer::kUp) return advance(tile, Progress::kActivated, num_blocks);
    finish_transfers(num_blocks, schedule.num_down_blocks());
    if (schedule.wraps()) advance(tile, Progress::kPushed, num_blocks);
  }

  // Called once a worker, when it has no more use for the counters. A worker may start after the others
  // have left, so only the last to leave can get the counters ready for the next call.
  template <class Team>
  MEGAMOE_INLINE void leave(const Team& team, int num_tiles) const {
    Control& c = control();
    const bool others_remain =
        team.lane() == 0 && Memory::add_acq_rel(&c.workers_exited.value, 1) + 1 != uint32_t(rank_.num_workers);
    if (!team.all(!others_remain)) return;
    MEGAMOE_ROLLED
    for (int t = team.lane(); t < num_tiles; t += Team::kSize) rank_.own(rank_.layout.progress)[t] = {};
    if (team.lane() != 0) return;
    for (Counter& tickets : c.tickets) tickets.value = 0;
    c.inputs_finished.value = c.transfers_finished.value = c.workers_exited.value = 0;
    c.calls_ended.value = call_;
  }

 private:
  using Flags = BufferLayout::Symmetric<uint32_t>;

  struct Sight {
    bool reached;
    uint32_t seen = 0;
    int peer = 0;
  };

  MEGAMOE_INLINE Control& control() const { return *rank_.own(rank_.layout.control); }
  MEGAMOE_INLINE bool has_failed() const { return Memory::load_relaxed(&control().failed.value) != 0; }

  MEGAMOE_INLINE uint32_t* progress(int tile, Progress what) const {
    return &rank_.own(rank_.layout.progress)[tile].counts[int(what)];
  }

  // Two copies, because a peer may begin the next call while a late worker here reads this call's.
  MEGAMOE_INLINE uint64_t* route_offsets(int peer) const {
    return rank_.on(peer, rank_.layout.route_offsets) + call_ % 2 * RouteTable::num_words(rank_.shape);
  }

  MEGAMOE_INLINE void raise(Flags flags) const {
    Memory::release_to_all(has_failed() ? 0 : rank_.shape.num_ranks, call_,
                           [&](int peer) { return rank_.on(peer, flags) + rank_.index; });
  }

  template <class Team>
  MEGAMOE_INLINE bool await_peers(const Team& team, Flags flags, WaitSite site) const {
    bool reached = true;
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < rank_.shape.num_ranks; peer += Team::kSize) {
      reached &= wait(site, call_, [&] {
        const uint32_t seen = Memory::acquire_from_peer(rank_.own(flags) + peer);
        // A peer may be a call ahead, and call numbers wrap.
        return Sight{int32_t(seen - call_) >= 0, seen, peer};
      });
    }
    return team.all(reached);
  }

  template <class Look>
  MEGAMOE_INLINE bool wait(WaitSite site, uint32_t expected, Look look) const {
    constexpr uint32_t kPollsPerCheck = 32;
    uint64_t deadline = 0;
    MEGAMOE_ROLLED
    for (uint32_t polls = 1;; ++polls) {
      const Sight sight = look();
      if (sight.reached) return true;
      Memory::pause(polls);
      if (polls % kPollsPerCheck != 0) continue;
      if (has_failed()) return false;
      // A local wait is usually held up by a peer's: it lasts longer, so that the cause is reported.
      if (deadline == 0) deadline = Memory::now_ns() + rank_.timeout_ns * (site <= WaitSite::kPeerDone ? 1 : 2);
      if (Memory::now_ns() < deadline) continue;
      if (Memory::add_acq_rel(&control().failed.value, 1) == 0) report(site, expected, sight);
      return false;
    }
  }

  MEGAMOE_INLINE void report(WaitSite site, uint32_t expected, const Sight& sight) const {
    Failure* failure = rank_.failure;
    failure->peer = sight.peer;
    failure->expected = expected;
    failure->seen = sight.seen;
    Memory::release_to_all(1, uint32_t(site), [&](int) { return reinterpret_cast<uint32_t*>(&failure->site); });
  }

  const Rank& rank_;
  uint32_t call_;
};

}  // namespace megamoe
