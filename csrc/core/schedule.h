// The order of a call's work. Every block derives the same schedule from the same counts, and no
// job waits for a later one: docs/protocol.md has the argument.
#pragma once

#include <cmath>

#include "core/tiling.h"
#include "core/weight_layout.h"

namespace megamoe {

// The tiles that take two weight blocks at once, which halves their token traffic.
struct Pairing {
  int least_rows = 33;           // Below this the traffic is too small to be worth the coarser tasks.
  int most_rows = 128;           // Above this the registers run out.
  int least_quarter_waves = 16;  // of single blocks over the workers. With fewer, pairs would leave too many idle.
  bool cuts_tiles = false;       // whether pairs gain more than wider tiles, so that none should have over most_rows

  MEGAMOE_INLINE constexpr bool suits(int64_t rows, int64_t tiles = 1) const {
    return rows >= tiles * least_rows && rows <= tiles * most_rows;
  }
};

// Some weight blocks, times one tile.
struct GemmItem {
  Tile tile;
  int first_block;
  int num_blocks;
};

// The items of one grouped GEMM. Up to `band_tiles` tiles of an expert form a band, within which
// the tile varies fastest, so that a weight block comes from HBM once a band.
struct GemmOrder {
  int row_blocks;
  int blocks_per_item;
  int items_per_tile;
  int band_tiles;

  MEGAMOE_INLINE static GemmOrder of(const TileTable& table, int row_blocks, int band_tiles, int num_workers,
                                     Pairing pairing = {}) {
    const int64_t tiles = table.num_tiles();
    const bool suits_pairs = pairing.suits(table.num_rows(), tiles);
    const bool plenty = tiles * row_blocks >= pairing.least_quarter_waves * num_workers / 4;
    if (suits_pairs && plenty) return {row_blocks, 2, ceil_div(row_blocks, 2), band_tiles};
    return {row_blocks, 1, row_blocks, band_tiles};
  }

  struct Band {
    int first_tile, num_tiles;
  };

  MEGAMOE_INLINE Band band_of(const Tile& tile) const {
    const int before = uint32_t(tile.index_in_expert) % band_tiles;
    return {tile.index - before, lesser(band_tiles, tile.tiles_in_expert - tile.index_in_expert + before)};
  }

  // Item `index` of the items_per_tile that form step `step`; there is one step a tile.
  MEGAMOE_INLINE GemmItem item(const TileTable& table, int step, int index) const {
    const Tile of_step = table.tile(step);
    if (of_step.tiles_in_expert > 1) {
      const Band band = band_of(of_step);
      const uint32_t in_band = (step - band.first_tile) * items_per_tile + index;
      step = band.first_tile + in_band % band.num_tiles;
      index = in_band / band.num_tiles;
    }
    const int first_block = index * blocks_per_item;
    return {table.sibling(of_step, step), first_block, lesser(blocks_per_item, row_blocks - first_block)};
  }
};

constexpr int kMaxBandTiles = 8;

// Rows in a mover's job: a power of two up to kRowAlignment. Larger jobs share the cost of signalling
// but finish later, so they grow past kQuickBytes only when every mover has plenty.
MEGAMOE_INLINE int rows_per_job(int num_rows, int row_bytes, int num_movers) {
  constexpr int kQuickBytes = 4096, kMostBytes = 32768, kPlenty = 8;
  int rows = 1;
  for (int more = 2; more <= kRowAlignment && more * row_bytes <= kMostBytes; more *= 2)
    if (num_rows > (more * row_bytes <= kQuickBytes ? rows : more * kPlenty) * num_movers) rows = more;
  return rows;
}

// Consecutive rows of one tile. A job that starts in padding has none.
struct RowJob {
  Tile tile;
  int first_row;
  int num_rows;

  MEGAMOE_INLINE static RowJob at(const TileTable& table, int first_row, int max_rows) {
    const Tile tile = table.tile_of_row(first_row);
    return {tile, first_row, clamped(tile.first_row + tile.num_rows - first_row, 0, max_rows)};
  }
};

// The input queue. Its first jobs each route a share of this rank's slots, and the rest each stage a
// run of its tokens. There is at most one job a worker, unless there is only one worker.
struct InputJobs {
  int num_tokens;
  int num_routers;
  int tokens_per_router;
  int tokens_per_job;
  int count;
  int warps_per_token;
  bool rows_are_long;  // too long to be quantized in the registers of that many warps

  static constexpr int kValuesPerWarp = 1024;

  static InputJobs of(const Shape& shape, int num_tokens, int num_workers, bool quantizes) {
    constexpr int kSlotsPerRouter = 1024, kMostRouters = 12;
    const int routers =
        clamped(ceil_div(num_tokens * shape.topk, kSlotsPerRouter), 1, clamped(num_workers / 2, 1, kMostRouters));
    const int tokens_per_job = greater(ceil_div(num_tokens, greater(num_workers - routers, 1)), 1);
    constexpr int kMostWarps = 8;
    int warps = 1;
    while (warps < kMostWarps && (warps * kValuesPerWarp < shape.hidden || 2 * warps * tokens_per_job <= kMostWarps))
      warps *= 2;
    return {.num_tokens = num_tokens,
            .num_routers = routers,
            .tokens_per_router = ceil_div(num_tokens, routers),
            .tokens_per_job = tokens_per_job,
            .count = routers + ceil_div(num_tokens, tokens_per_job),
            .warps_per_token = warps,
            .rows_are_long = quantizes && warps * kValuesPerWarp < shape.hidden};
  }

  struct Tokens {
    int begin, end;
  };

  MEGAMOE_INLINE Tokens tokens(int job) const {
    const int size = job < num_routers ? tokens_per_router : tokens_per_job;
    const int begin = (job < num_routers ? job : job - num_routers) * size;
    return {lesser(begin, num_tokens), lesser(begin + size, num_tokens)};
  }
};

// What the host expects of a call, supposing that the peers' batches are like this rank's. It only affects speed.
struct TileEstimate {
  bool is_light;
  int tile_rows[2];  // of a typical tile, and of a large one

  static TileEstimate of(const Shape& shape, const InputJobs& jobs) {
    constexpr int kMostLightSlots = 1024;
    const int slots = jobs.num_tokens * shape.topk, mean = clamped(slots / shape.local_experts, 1, kMaxTileRows);
    return {!jobs.rows_are_long && slots <= kMostLightSlots,
            {mean, lesser(mean + int(1.5 * std::sqrt(mean)) + 1, kMaxTileRows)}};
  }
};

constexpr int kUsualMemoryShare = 2;

enum class Layer : int { kUp, kDown };

struct FusedItem {
  Layer layer;
  GemmItem gemm;
};

// A step begins with `turns` pairs of a GEMM 1 and a GEMM 2 item. The rest of its `ups` follow, and then of GEMM 2.
struct StepItem {
  bool is_up;
  uint32_t index;

  MEGAMOE_INLINE static StepItem at(uint32_t place, uint32_t ups, uint32_t turns) {
    if (place < 2 * turns) return {place % 2 == 0, place / 2};
    const bool is_up = place - turns < ups;
    return {is_up, place - (is_up ? turns : ups)};
  }
};

// The fused call. Step s of its GEMM queue is step s of GEMM 1 and step s - lag of GEMM 2, whose items take turns.
// Mixing the two spreads the results' traffic evenly over the whole call, which keeps a slow link busy.
struct Schedule {
  int num_tiles;
  int num_rows;
  GemmOrder up, down;
  GemmOrder shared_up;  // The shared expert's tiles come first, since they need nothing from a peer.
  int lag;
  int num_items;
  int ring_rows;
  int head_rows;  // those that the first wave of items needs, which every idle warp helps to pull

  MEGAMOE_INLINE static Schedule of(const Shape& shape, const TileTable& table, int ring_rows, int num_workers,
                                    int up_rows, int shared_up_rows, Pairing pairing = {}) {
    const int num_tiles = table.num_tiles(), ring_tiles = ring_rows / kMaxTileRows;
    const bool wraps = table.num_rows() > ring_rows;
    const int band_tiles = clamped(wraps ? ring_tiles / 6 : num_tiles, 1, kMaxBandTiles);

    Schedule s{};
    s.num_tiles = num_tiles;
    s.num_rows = table.num_rows();
    s.ring_rows = ring_rows;
    s.up = GemmOrder::of(table, ceil_div<uint32_t>(up_rows, kBlockRows), band_tiles, num_workers, pairing);
    s.down = GemmOrder::of(table, ceil_div<uint32_t>(shape.hidden, kBlockRows), band_tiles, num_workers, pairing);
    s.num_items = num_tiles * (s.up.items_per_tile + s.down.items_per_tile);
    if (table.first_routed) {
      s.shared_up =
          GemmOrder::of(table, ceil_div<uint32_t>(shared_up_rows, kBlockRows), band_tiles, num_workers, pairing);
      s.num_items += table.num_shared_tiles() * (s.shared_up.items_per_tile - s.up.items_per_tile);
    }

    // GEMM 2 of a band must come after its GEMM 1, and before GEMM 1 of any band that reuses its
    // ring rows. A quarter of the ring is left for the pulls to run ahead.
    const int most_lag = wraps ? ring_tiles - ring_tiles / 4 - 2 * band_tiles + 1 : num_tiles;
    s.lag = lesser(band_tiles - 1 + s.steps_in_flight(shape, num_workers), lesser(most_lag, num_tiles));
    s.head_rows = lesser(s.first_wave_rows(shape, table, num_workers), ring_rows);
    return s;
  }

  MEGAMOE_INLINE const GemmOrder& up_of(bool is_shared) const { return is_shared ? shared_up : up; }

  MEGAMOE_INLINE FusedItem item(const TileTable& table, uint32_t ticket) const {
    // Skips whole runs of steps that have the same numbers of items.
    uint32_t step = 0, ups, period;
    bool is_shared;
    MEGAMOE_ROLLED
    while (true) {
      is_shared = step < uint32_t(table.num_shared_tiles());
      const bool early = step < uint32_t(lag), late = step >= uint32_t(num_tiles);
      ups = late ? 0 : up_of(is_shared).items_per_tile;
      period = ups + (early ? 0 : down.items_per_tile);
      const uint32_t ups_end = is_shared ? table.num_shared_tiles() : num_tiles;
      const uint32_t end = early ? lesser<uint32_t>(lag, ups_end) : ups_end, span = (end - step) * period;
      if (late || ticket < span) break;
      ticket -= span;
      step = end;
    }
    step += ticket / period;
    // With less lag than a band, this step's GEMM 2 would need its GEMM 1.
    const auto [is_up, index] = StepItem::at(ticket % period, ups, lag < up.band_tiles ? 0 : lesser(ups, period - ups));
    return {is_up ? Layer::kUp : Layer::kDown,
            (is_up ? up_of(is_shared) : down).item(table, is_up ? step : step - lag, index)};
  }

  // An item's share of HBM, against the others that run with it. When GEMM 1 is one or two waves and a part, the
  // workers that will take that part get more, so that all end together instead of the few going on alone.
  MEGAMOE_INLINE int memory_share(uint32_t ticket, uint32_t num_workers) const {
    const uint32_t items = num_tiles * up.items_per_tile;
    if (ticket >= items || items <= num_workers || items >= 3 * num_workers) return kUsualMemoryShare;
    const uint32_t waves = items > 2 * num_workers ? 2 : 1;
    const uint32_t place = ticket - (ticket >= 2 * num_workers ? 2 : ticket >= num_workers ? 1 : 0) * num_workers;
    return waves + (place < items - waves * num_workers) * 2;
  }

  // The pullers restage too, once they have nothing left to pull.
  MEGAMOE_INLINE int num_restagers(int num_workers) const {
    return head_rows == num_rows ? 2 * num_workers : num_workers;
  }

  MEGAMOE_INLINE bool wraps() const { return num_rows > ring_rows; }
  MEGAMOE_INLINE int num_down_blocks() const { return num_tiles * down.row_blocks; }

  // A tile is contiguous in the ring: one that starts near the end runs on into an overhang.
  MEGAMOE_INLINE int ring_row(const Tile& tile) const {
    if (tile.first_row < ring_rows) return tile.first_row;
    return uint32_t(tile.first_row) % ring_rows;
  }
  MEGAMOE_INLINE int ring_row(const RowJob& job) const {
    return ring_row(job.tile) + job.first_row - job.tile.first_row;
  }
  // A small call packs its rows tightly, so that a large buffer costs it no extra pages.
  MEGAMOE_INLINE int ring_capacity() const { return wraps() ? ring_rows + kMaxTileRows : num_rows; }

 private:
  MEGAMOE_INLINE int first_wave_rows(const Shape& shape, const TileTable& table, int num_workers) const {
    // A few rows are best pulled at once. The smallest experts multiply a row faster than one warp a block can pull it.
    if (num_rows <= 6 * num_workers || shape.hidden * shape.intermediate < 1 << 20) return num_rows;
    const int tile = lesser<int>(uint32_t(num_workers - 1) / up.items_per_tile, num_tiles - 1);
    const int expert = table.expert_of_tile(tile);
    const uint32_t tiles = round_up<uint32_t>(tile - table.first_tiles()[expert] + 1, up.band_tiles);
    return lesser<int>(table.first_rows()[expert] + tiles * kMaxTileRows, table.first_rows()[expert + 1]);
  }

  // Steps that pass between drawing a GEMM 1 item and its activations being staged, with a margin
  // of two for tiles of unequal width.
  MEGAMOE_INLINE int steps_in_flight(const Shape& shape, int num_workers) const {
    constexpr int kLatencyInKBlocks = 48;
    const int up_k = k_blocks_in(shape.hidden), down_k = k_blocks_in(shape.intermediate);
    const int item_time = up.blocks_per_item * up_k + kLatencyInKBlocks;
    return ceil_div<uint32_t>(2 * num_workers * item_time, up.row_blocks * up_k + down.row_blocks * down_k);
  }
};

}  // namespace megamoe
