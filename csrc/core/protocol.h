// Every flag and counter that orders work between threads or ranks. docs/protocol.md has the arguments.
//
// The fused call, dispatch and combine each take one call number and follow the same outline: send
// offsets and raise `ready` on every peer, move data once the peers are ready, raise `done` on every
// peer, and end only when all peers are done.
#pragma once

#include "core/rank.h"
#include "core/route_table.h"
#include "core/schedule.h"
#include "core/watchdog.h"

namespace megamoe {

// `Memory` supplies the atomics and the clock: see device/memory_model.cuh and cpu/memory_model.h.
template <class Memory>
class Protocol {
 public:
  MEGAMOE_INLINE Protocol(const Rank& rank, Stamp call) : rank_(rank), call_(call) {}

  // Kept in device memory, so that a replayed graph advances it.
  MEGAMOE_INLINE static Stamp current_call(const Rank& rank, CallKind kind) {
    return Stamp::of(Memory::load_relaxed(&rank.own(rank.layout.control)->calls_ended.value) + 1, kind);
  }

  MEGAMOE_INLINE bool has_failed() const { return watchdog().has_failed(); }

  MEGAMOE_INLINE static uint32_t draw(const Rank& rank, Queue queue) {
    return Memory::increment_relaxed(&rank.own(rank.layout.control)->tickets[int(queue)].value);
  }
  MEGAMOE_INLINE uint32_t draw(Queue queue) const { return draw(rank_, queue); }

  // More workers than one call has mean that a second call has begun, on another stream or thread.
  MEGAMOE_INLINE void check_alone(uint32_t worker_ticket) const {
    const uint32_t num_workers = rank_.num_workers;
    if (worker_ticket >= num_workers)
      watchdog().fail(Cause::kOverlap, {.site = WaitSite::kEarlierCall,
                                        .peer = rank_.index,
                                        .expected = num_workers,
                                        .seen = worker_ticket + 1,
                                        .aborted_rank = -1});
  }

  // Word `word` of the RouteTable-shaped list that tells each peer where its experts' routes are.
  MEGAMOE_INLINE void send_route_offset(int word, const int* expert_offsets) const {
    const uint32_t per_rank = rank_.shape.local_experts + 1, peer = word / per_rank;
    send_word(route_offsets(peer) + rank_.index * per_rank + word % per_rank,
              expert_offsets ? expert_offsets[word - peer] : 0);
  }

  // One team of the rank calls this.
  template <class Team>
  MEGAMOE_INLINE void send_identity(const Team& team, const IdentitySource& identity_source) const {
    const Shape& shape = rank_.shape;
    const auto words =
        bits_as<Identity::Words>(identity_source.identity(rank_.index * shape.local_experts, shape.num_experts));
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < shape.num_ranks; peer += Team::kSize)
      for (int i = 0; i < Identity::kWords; ++i) send_word(identity_words(peer, rank_.index) + i, words.at[i]);
  }

  // For a combine, which has no routes. No stamp then stays in place long enough to come round again.
  template <class Team>
  MEGAMOE_INLINE void send_no_routes(const Team& team) const {
    MEGAMOE_ROLLED
    for (int word = team.lane(); word < RouteTable::num_words(rank_.shape); word += Team::kSize)
      send_route_offset(word, nullptr);
    send_identity(team, {});
  }

  // Pairs with send_route_offset(). Fills words first, first + stride, ... of the table.
  MEGAMOE_INLINE bool receive_route_offsets(const RouteTable& table, int first, int stride) const {
    constexpr int kBatch = 4;  // loads in flight
    const int num_words = RouteTable::num_words(rank_.shape);
    const uint64_t* inbox = route_offsets(rank_.index);
    MEGAMOE_ROLLED
    for (; first < num_words; first += kBatch * stride) {
      const bool arrived = watchdog().wait(WaitSite::kPeerRouting, call_.bits, [&] {
        uint64_t words[kBatch];
        uint32_t seen = call_.bits, missing = 0;
        for (int i = 0; i < kBatch; ++i)
          words[i] = Memory::load_relaxed(inbox + lesser(first + i * stride, num_words - 1));
        for (int i = kBatch - 1; i >= 0; --i) {
          const int word = first + i * stride;
          if (word < num_words) table.words[word] = uint32_t(words[i]);
          if (word < num_words && words[i] >> 32 != call_.bits) seen = words[i] >> 32, missing = word;
        }
        return PollResult{seen == call_.bits, seen, int(missing / table.words_per_rank)};
      });
      if (!arrived) return false;
    }
    return true;
  }

  // Pairs with send_identity() on every rank. It must precede `done`, which a call that disagrees then never raises.
  template <class Team>
  MEGAMOE_INLINE void check_identities(const Team& team) const {
    MEGAMOE_ROLLED
    for (int word = team.lane(); word < rank_.shape.num_ranks * Identity::kWords; word += Team::kSize)
      watchdog().wait(WaitSite::kPeerRouting, call_.bits, [&] {
        const uint32_t seen = Memory::load_relaxed(identity_words(rank_.index, 0) + word) >> 32;
        return PollResult{seen == call_.bits, seen, word / Identity::kWords};
      });
    team.sync();
    watchdog().require_agreement(team, rank_.shape.num_ranks, [&](int source) {
      Identity::Words words;
      for (int i = 0; i < Identity::kWords; ++i)
        words.at[i] = Memory::load_relaxed(identity_words(rank_.index, source) + i);
      return bits_as<Identity>(words);
    });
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

  // Pairs with finish_inputs() on every rank, and with the relay for those on other nodes.
  template <class Team>
  MEGAMOE_INLINE bool await_peers_ready(const Team& team, int phase = 0) const {
    return await_peers(team, rank_.layout.ready_flags, WaitSite::kPeerReady, phase);
  }

  // The phase that a tile's rows wait for. Within one node, all tokens are ready at once.
  MEGAMOE_INLINE int phase_of(const TileTable& table, const Tile& tile) const {
    if (table.is_shared(tile.expert)) return kOwnTokensPhase;
    return rank_.has_relay ? phase_of_expert(tile.expert - table.first_routed) : 0;
  }

  // Pairs with finish_transfers() on every rank. Returns whether the results can be trusted.
  template <class Team>
  MEGAMOE_INLINE bool await_peers_done(const Team& team) const {
    const bool was_healthy = !has_failed();
    const bool complete = await_peers(team, rank_.layout.done_flags, WaitSite::kPeerDone) && team.all(was_healthy);
    if (!complete) watchdog().tell_peers(team);
    return complete;
  }

  MEGAMOE_INLINE void advance(int tile, Progress what, uint32_t count) const {
    Memory::add_release(progress(tile, what), count);
  }

  // Pairs with advance(). `meanwhile` runs before each poll, and must not block.
  template <class Meanwhile>
  MEGAMOE_INLINE void await(int tile, Progress what, uint32_t count, WaitSite site, Meanwhile meanwhile) const {
    const uint32_t* counter = progress(tile, what);
    watchdog().wait(site, count, [&] {
      meanwhile();
      const uint32_t seen = Memory::acquire_local(counter);
      return PollResult{seen >= count, seen, rank_.index};
    });
  }

  // Pairs with the pulls, for GEMM 1, or the restaging, for GEMM 2, of the tile's rows. Activations with no scales
  // are not restaged, so there it pairs with finish_gemm() of the tile's `up_blocks`.
  template <class Tokens, class Meanwhile>
  MEGAMOE_INLINE void await_operand(Layer layer, int tile, int num_rows, int up_blocks, Meanwhile meanwhile) const {
    constexpr Progress kStaged = Tokens::kHasScales ? Progress::kRestaged : Progress::kActivated;
    constexpr WaitSite kSite = Tokens::kHasScales ? WaitSite::kRowsRestaged : WaitSite::kRowsActivated;
    const bool up = layer == Layer::kUp;
    await(tile, up ? Progress::kPulled : kStaged, up || Tokens::kHasScales ? num_rows : up_blocks,
          up ? WaitSite::kRowsPulled : kSite, meanwhile);
  }

  // Pairs with finish_gemm() of the tile's GEMM 1 items.
  MEGAMOE_INLINE void await_activations(const Schedule& schedule, const TileTable& table, const Tile& tile) const {
    await(tile.index, Progress::kActivated, schedule.up_of(table.is_shared(tile.expert)).row_blocks,
          WaitSite::kRowsActivated, [] {});
  }

  // Pairs with finish_gemm() of the GEMM 2 items that used this ring row one lap ago.
  MEGAMOE_INLINE void await_ring_row(const Schedule& schedule, const TileTable& table, int row) const {
    if (row < schedule.ring_rows) return;
    const int previous = table.tile_of_row(row - schedule.ring_rows).index;
    await(previous, Progress::kPushed, schedule.down.row_blocks, WaitSite::kRingRowsFree, [] {});
  }

  MEGAMOE_INLINE void finish_gemm(const Schedule& schedule, Layer layer, int tile, int num_blocks) const {
    if (layer == Layer::kUp) return advance(tile, Progress::kActivated, num_blocks);
    finish_transfers(num_blocks, schedule.num_down_blocks() + 1);
    if (schedule.wraps() || rank_.has_relay) advance(tile, Progress::kPushed, num_blocks);
  }

  // A fused call counts its one check of the identities as a transfer, so nothing but `done` waits for that.
  MEGAMOE_INLINE void finish_check(const Schedule& schedule) const {
    finish_transfers(1, schedule.num_down_blocks() + 1);
  }

  // Called once a worker, when it has no more use for the counters. A worker may start after the others
  // have left, so only the last to leave can get the counters ready for the next call.
  // Returns whether this was the last.
  template <class Team>
  MEGAMOE_INLINE bool leave(const Team& team, int num_tiles) const {
    Control& c = control();
    const bool others_remain =
        team.lane() == 0 && Memory::add_acq_rel(&c.workers_exited.value, 1) + 1 != uint32_t(rank_.num_workers);
    if (!team.all(!others_remain)) return false;
    MEGAMOE_ROLLED
    for (int t = team.lane(); t < num_tiles; t += Team::kSize) rank_.own(rank_.layout.progress)[t] = {};
    if (team.lane() == 0) {
      for (Counter& tickets : c.tickets) tickets.value = 0;
      c.inputs_finished.value = c.transfers_finished.value = c.workers_exited.value = 0;
      c.calls_ended.value = call_.number();
    }
    return true;
  }

  MEGAMOE_INLINE uint32_t* progress(int tile, Progress what) const {
    return &rank_.own(rank_.layout.progress)[tile].counts[int(what)];
  }

  // Two copies, because a peer may begin the next call while a late worker here reads this call's.
  MEGAMOE_INLINE uint64_t* route_offsets(int peer) const {
    return rank_.on(peer, rank_.layout.route_offsets) + call_.number() % 2 * RouteTable::num_words(rank_.shape);
  }

  MEGAMOE_INLINE uint64_t* identity_words(int peer, int source) const {
    const int copy = call_.number() % 2 * rank_.shape.num_ranks;
    const int first = 2 * RouteTable::num_words(rank_.shape);
    return rank_.on(peer, rank_.layout.route_offsets) + first + (copy + source) * Identity::kWords;
  }

 private:
  using Flags = BufferLayout::Symmetric<uint32_t>;

  MEGAMOE_INLINE Control& control() const { return *rank_.own(rank_.layout.control); }
  MEGAMOE_INLINE Watchdog<Memory> watchdog() const { return Watchdog<Memory>(rank_); }

  // Each word carries the stamp, so weight loads can start without a fence or a second flag.
  MEGAMOE_INLINE void send_word(uint64_t* to, uint32_t value) const {
    Memory::store_relaxed(to, uint64_t(call_.bits) << 32 | value);
  }

  MEGAMOE_INLINE void raise(Flags flags) const {
    Memory::release_to_all(has_failed() ? 0 : rank_.shape.num_ranks, call_.bits,
                           [&](int peer) { return rank_.on(peer, flags) + rank_.index; });
  }

  MEGAMOE_INLINE bool await_peer(int peer, Flags flags, WaitSite site, int phase) const {
    return watchdog().wait(site, call_.bits, [&] {
      const uint32_t seen = Memory::acquire_from_peer(rank_.own(flags) + peer);
      return PollResult{call_.is_reached_by({seen}, phase), seen, peer};
    });
  }

  template <class Team>
  MEGAMOE_INLINE bool await_peers(const Team& team, Flags flags, WaitSite site, int phase = 0) const {
    bool reached = true;
    MEGAMOE_ROLLED
    for (int peer = team.lane(); peer < rank_.shape.num_ranks; peer += Team::kSize)
      if (phase != kOwnTokensPhase || peer == rank_.index) reached &= await_peer(peer, flags, site, phase);
    return team.all(reached);
  }

  const Rank& rank_;
  Stamp call_;
};

// Set-up's proof that each mapping leads to its peer: leaves nonce + peer there, and reads it back.
template <class Memory>
MEGAMOE_INLINE uint64_t handshake(const Rank& rank, int peer, uint64_t nonce) {
  uint64_t* word = rank.on(peer, rank.layout.nonces) + rank.index;
  Memory::store_relaxed(word, nonce + peer);
  return Memory::load_relaxed(word);
}

}  // namespace megamoe
