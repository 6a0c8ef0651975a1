// Cuts each expert's rows into tiles, from the counts of this call.
#pragma once

#include "core/shape.h"
#include "core/team.h"

namespace megamoe {

constexpr int kTileStep = 16;  // Only an expert's last tile is not a multiple of this.

struct Tile {
  int index;
  int expert;
  int first_row;
  int num_rows;
  int index_in_expert;
  int tiles_in_expert;
};

// The most rows in a tile, which may be fewer for an expert that has many.
struct TileLimit {
  int rows = kMaxTileRows;
  int rows_of_large = rows, least_large = 0;

  MEGAMOE_INLINE int num_tiles(int count) const {
    return rows_of_large != rows && count >= least_large ? ceil_div(count, rows_of_large) : ceil_div(count, rows);
  }
};

// An expert's rows as the fewest tiles that hold them, equal to within one step.
// The early returns here and in the schedule spare a small call divisions, which one thread does slowly.
struct ExpertCut {
  int short_rows;  // The first num_long tiles have one step more.
  int num_long;

  MEGAMOE_INLINE static ExpertCut of(uint32_t num_rows, uint32_t num_tiles) {
    const uint32_t steps = ceil_div<uint32_t>(num_rows, kTileStep);
    if (num_tiles == 1) return {int(steps * kTileStep), 0};
    return {int(steps / num_tiles * kTileStep), int(steps % num_tiles)};
  }
  MEGAMOE_INLINE int first_row(int tile) const { return tile * short_rows + lesser(tile, num_long) * kTileStep; }
  MEGAMOE_INLINE int tile_of(int row) const {
    if (row < short_rows) return 0;
    const bool in_long = row < first_row(num_long);
    return uint32_t(in_long ? row : row - num_long * kTileStep) / (short_rows + (in_long ? kTileStep : 0));
  }
};

// A view of num_words() ints.
struct TileTable {
  int* words;
  int num_experts;
  int first_routed = 0;  // 1 if expert 0 is the shared one, whose rows are this rank's own tokens

  MEGAMOE_INLINE static constexpr int num_words(int num_experts) { return 3 * num_experts + 2; }
  MEGAMOE_INLINE int* counts() const { return words; }
  MEGAMOE_INLINE int* first_rows() const { return words + num_experts; }
  MEGAMOE_INLINE int* first_tiles() const { return words + 2 * num_experts + 1; }
  MEGAMOE_INLINE int num_rows() const { return first_rows()[num_experts]; }
  MEGAMOE_INLINE int num_tiles() const { return first_tiles()[num_experts]; }
  MEGAMOE_INLINE int num_shared_tiles() const { return first_routed ? first_tiles()[1] : 0; }
  MEGAMOE_INLINE bool is_shared(int expert) const { return first_routed && expert == 0; }
  MEGAMOE_INLINE int expert_in_weights(int expert) const { return is_shared(expert) ? 0 : expert - first_routed; }

  // Counts come from device memory, so rows past `max_rows` are cut off and never touched.
  template <class Team, class CountOf>
  MEGAMOE_INLINE void build(const Team& team, int max_rows, TileLimit limit, CountOf count_of) const {
    MEGAMOE_ROLLED
    for (int e = team.lane(); e < num_experts; e += Team::kSize) {
      counts()[e] = clamped(count_of(e), 0, max_rows);
      first_rows()[e] = lesser(round_up(counts()[e], kRowAlignment), max_rows);
    }
    exclusive_scan(team, first_rows(), num_experts, max_rows);
    MEGAMOE_ROLLED
    for (int e = team.lane(); e < num_experts; e += Team::kSize) {
      counts()[e] = lesser(counts()[e], max_rows - first_rows()[e]);
      first_tiles()[e] = limit.num_tiles(counts()[e]);
    }
    exclusive_scan(team, first_tiles(), num_experts);
  }

  template <class Team>
  MEGAMOE_INLINE void add_counts_to(const Team& team, int* totals) const {
    MEGAMOE_ROLLED
    for (int e = team.lane() + first_routed; e < num_experts; e += Team::kSize)
      totals[e - first_routed] += uint32_t(counts()[e]);
  }

  MEGAMOE_INLINE int expert_of_tile(int index) const { return last_at_most(first_tiles(), index); }

  MEGAMOE_INLINE Tile tile(int index) const {
    const int expert = expert_of_tile(index);
    return tile_of_expert(expert, cut(expert), index - first_tiles()[expert]);
  }

  MEGAMOE_INLINE Tile sibling(const Tile& tile, int index) const {
    return tile_of_expert(tile.expert, cut(tile.expert), index - tile.index + tile.index_in_expert);
  }

  // A padding row belongs to the tile that it follows.
  MEGAMOE_INLINE Tile tile_of_row(int row) const {
    const int expert = last_at_most(first_rows(), row);
    const ExpertCut expert_cut = cut(expert);
    return tile_of_expert(expert, expert_cut, expert_cut.tile_of(row - first_rows()[expert]));
  }

 private:
  MEGAMOE_INLINE int tiles_in(int expert) const { return first_tiles()[expert + 1] - first_tiles()[expert]; }
  MEGAMOE_INLINE ExpertCut cut(int expert) const { return ExpertCut::of(counts()[expert], tiles_in(expert)); }

  MEGAMOE_INLINE Tile tile_of_expert(int expert, ExpertCut cut, int i) const {
    const int begin = cut.first_row(i), end = lesser(cut.first_row(i + 1), counts()[expert]);
    return {.index = first_tiles()[expert] + i,
            .expert = expert,
            .first_row = first_rows()[expert] + begin,
            .num_rows = end - begin,
            .index_in_expert = i,
            .tiles_in_expert = tiles_in(expert)};
  }

  MEGAMOE_INLINE int last_at_most(const int* sorted, int value) const {
    int low = 0;
    for (int high = num_experts; high - low > 1;) {
      const int middle = (low + high) >> 1;
      if (sorted[middle] <= value) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace megamoe
