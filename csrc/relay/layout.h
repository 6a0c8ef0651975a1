// The memory of a rank whose peers are on several nodes. It follows the rank's own symmetric part.
//
// A rank's partner on another node is the rank in the same place there, a number of hops further round the nodes.
// For each partner it keeps a mirror: a symmetric part that the kernels of this node take for that partner's own.
#pragma once

#include "core/buffer_layout.h"
#include "core/phases.h"

namespace megamoe::relay {

constexpr int kMaxTeams = 128, kTeamsPerBlock = 16;

// How far a carrier has come with one partner: through a phase of its tokens, or through the results too.
struct Step {
  static constexpr int kAllTokens = kFirstPhase + 1, kResults = kAllTokens + 1, kPerCall = kResults + 1;

  MEGAMOE_INLINE static int of_phase(int phase) { return kAllTokens - phase; }
  MEGAMOE_INLINE static int last_phase_in(int step) { return greater(kAllTokens - step, 0); }
};

// Only the link touches these. Each has one writer, on the partner, and only rises.
struct alignas(128) Signals {
  uint64_t steps[kMaxTeams - 1];  // [carrier]: the call's number * Step::kPerCall + a step
  uint64_t header;                // the call's number
};

struct alignas(128) TeamState {
  uint64_t calls, bytes_sent;
};

struct Layout {
  template <class T>
  using Symmetric = BufferLayout::Symmetric<T>;

  int ranks_per_node, num_nodes;
  // A header is the stamped words that a rank has for each rank of a node, and then its identity.
  int offset_words, header_words;
  size_t mirror_bytes;

  // Those with [hop] leave out hop 0.
  Symmetric<std::byte> mirrors;      // [hop]
  Symmetric<Signals> signals;        // [hop]
  Symmetric<uint64_t> aborted_rank;  // a signal too: 1 + a rank that gave up a wait, set by any partner
  Symmetric<uint64_t> headers_in;    // [hop][word], put by the partner
  Symmetric<uint64_t> headers_out;   // [hop][word]
  Symmetric<uint64_t> headers_kept;  // [hop][word]: the last dispatch's, for its combine
  Symmetric<Counter> experts_done;   // [place], written by this node's ranks
  Symmetric<TeamState> teams;        // which no other rank touches
  size_t num_bytes;

  static Layout of(const Shape& shape, const BufferLayout& own, int ranks_per_node) {
    const int hops = shape.num_ranks / ranks_per_node - 1, offset_words = ranks_per_node * (shape.local_experts + 1);
    const int header_words = offset_words + Identity::kWords;
    const size_t mirror_bytes = own.x.offset;  // Peers read nothing from there on.
    Arena<Space::kSymmetric> arena;
    arena.take<std::byte>(own.symmetric_bytes);
    return {.ranks_per_node = ranks_per_node,
            .num_nodes = hops + 1,
            .offset_words = offset_words,
            .header_words = header_words,
            .mirror_bytes = mirror_bytes,
            .mirrors = arena.take<std::byte>(hops, mirror_bytes),
            .signals = arena.take<Signals>(hops),
            .aborted_rank = arena.take<uint64_t>(1),
            .headers_in = arena.take<uint64_t>(hops, header_words),
            .headers_out = arena.take<uint64_t>(hops, header_words),
            .headers_kept = arena.take<uint64_t>(hops, header_words),
            .experts_done = arena.take<Counter>(ranks_per_node),
            .teams = arena.take<TeamState>(kMaxTeams),
            .num_bytes = arena.size()};
  }

  MEGAMOE_INLINE int first_of_node(int rank) const { return rank - rank % ranks_per_node; }
  MEGAMOE_INLINE int partner(int rank, int hop) const {
    return (rank + hop * ranks_per_node) % (num_nodes * ranks_per_node);
  }
  // What the partner calls the hop between the two.
  MEGAMOE_INLINE int back(int hop) const { return num_nodes - hop; }

  // What the kernels of `rank` take for the memory of `peer`. It needs the `addresses` of that rank's node alone.
  std::byte* address_for(int rank, int peer, std::byte* const* addresses) const {
    const int hop = (peer / ranks_per_node - rank / ranks_per_node + num_nodes) % num_nodes;
    std::byte* keeper = addresses[first_of_node(rank) + peer % ranks_per_node];
    return hop == 0 ? keeper : keeper + mirrors.offset + (hop - 1) * mirror_bytes;
  }
};

}  // namespace megamoe::relay
