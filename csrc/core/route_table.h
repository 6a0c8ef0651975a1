// Where each peer keeps the routes that lead to this rank's experts.
#pragma once

#include "core/rank.h"
#include "core/tiling.h"

namespace megamoe {

// Where one of an expert's rows comes from.
struct RowOrigin {
  int source;
  int position;  // in the source's routes. The shared expert has none, and there it is the token.
  bool is_shared;

  struct Token {
    const uint8_t* codes;
    float scale;
  };

  MEGAMOE_INLINE Route route(const Rank& rank) const {
    return is_shared ? Route{position, 1} : rank.on(source, rank.layout.routes)[position];
  }
  // After a failed wait a route may hold anything.
  MEGAMOE_INLINE int slot(const Rank& rank, Route route) const {
    return lesser<uint32_t>(route.slot, rank.shape.max_slots() - 1);
  }
  MEGAMOE_INLINE int token_index(const Rank& rank, Route route) const {
    return is_shared ? position : uint32_t(slot(rank, route)) / rank.shape.topk;
  }

  template <class Tokens>
  MEGAMOE_INLINE Token token(const Rank& rank, int token) const {
    return {rank.pulled_row<Tokens>(source, token),
            Tokens::kHasScales ? rank.on(source, rank.layout.outbox_scales)[token] : 1};
  }

  MEGAMOE_INLINE void admit(const Rank& rank, Route route, const Inbox& inbox, int inbox_row) const {
    inbox.routing_weights[inbox_row] = route.weight;
    inbox.homes[inbox_row] = Home::of(source, slot(rank, route));
  }
};

// A view of num_words() ints: for each source rank, the position in its sorted routes at which each
// local expert begins, and at which the last one ends.
struct RouteTable {
  int* words;
  int words_per_rank;
  int first_routed;  // as in the TileTable, whose numbers for the experts origin_of() takes

  MEGAMOE_INLINE static constexpr int num_words(const Shape& shape) { return shape.num_experts + shape.num_ranks; }

  MEGAMOE_INLINE int begin(int source, int expert) const { return words[source * words_per_rank + expert]; }
  MEGAMOE_INLINE int count(int source, int expert) const { return begin(source, expert + 1) - begin(source, expert); }

  // When not every peer's words arrived, the call goes on with no rows.
  template <class Team>
  MEGAMOE_INLINE void tile(const Team& team, const Shape& shape, bool complete, const TileTable& table,
                           TileLimit limit = {}, int shared_rows = 0) const {
    table.build(team, first_routed ? shape.max_rows_with_shared() : shape.max_rows(), limit, [&](int expert) {
      if (table.is_shared(expert)) return complete ? shared_rows : 0;
      int total = 0;
      MEGAMOE_ROLLED
      for (int source = 0; complete && source < shape.num_ranks; ++source)
        total += count(source, expert - first_routed);
      return total;
    });
  }

  // Each rank starts with its own tokens, so that the ranks do not all pull from one peer at once.
  MEGAMOE_INLINE RowOrigin origin_of(const Rank& rank, int expert, int index) const {
    int source = rank.index;
    if (first_routed && expert-- == 0) return {source, index, true};
    while (index >= count(source, expert)) {
      index -= count(source, expert);
      source = source + 1 == rank.shape.num_ranks ? 0 : source + 1;
    }
    return {source, begin(source, expert) + index, false};
  }
};

// The tables that a worker builds in a dispatch or a fused call, over num_words() ints.
struct CallTables {
  int* words;
  const Shape& shape;
  bool with_shared = false;  // whether the tiles have a place for a shared expert

  MEGAMOE_INLINE static constexpr int num_words(const Shape& shape) {
    return 2 * (shape.num_experts + 1) + RouteTable::num_words(shape) + TileTable::num_words(shape.local_experts + 1);
  }
  // A router's: where each expert's routes begin, and where the next of its own share goes.
  MEGAMOE_INLINE int* sort_offsets() const { return words; }
  MEGAMOE_INLINE int* sort_cursors() const { return words + shape.num_experts + 1; }
  MEGAMOE_INLINE RouteTable routes() const {
    return {sort_cursors() + shape.num_experts + 1, shape.local_experts + 1, with_shared};
  }
  MEGAMOE_INLINE TileTable tiles() const {
    return {routes().words + RouteTable::num_words(shape), shape.local_experts + with_shared, with_shared};
  }
  MEGAMOE_INLINE int* end() const { return words + num_words(shape); }
};

// No shape needs more.
constexpr int kMaxTableWords = CallTables::num_words({.num_ranks = kMaxRanks,
                                                      .num_experts = kMaxExperts,
                                                      .local_experts = kMaxExperts,
                                                      .max_tokens = kMaxSlots,
                                                      .topk = kMaxTopk,
                                                      .hidden = kMaxFeatures,
                                                      .intermediate = kMaxFeatures});

}  // namespace megamoe
