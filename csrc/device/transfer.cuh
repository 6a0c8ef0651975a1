// Moving rows between ranks, a warp at a time.
#pragma once

#include "device/staging.cuh"

namespace megamoe {

// Copies a row of 128-byte lines, kBatch chunks a lane in flight.
template <int kBatch, class Lanes>
MEGAMOE_DEVICE void copy_row(const void* from, int num_lines, Lanes lanes, const RowTarget& target) {
  const uint4* source = static_cast<const uint4*>(from) + lanes.line() * kChunksPerBlock + lanes.chunk();
  auto to = target.cursor(lanes.line(), lanes.chunk(), lanes.lines);
#pragma unroll 1
  for (int left = (num_lines - lanes.line() + lanes.lines - 1) >> lanes.lines / 2; left > 0; left -= kBatch) {
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, source += lanes.lines * kChunksPerBlock)
      if (i < left) chunks[i] = __ldcg(source);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) to.put(chunks[i], i < left);
  }
}

// Stages row `index` of `rows` with a whole warp, and returns its scale.
template <class Tokens>
MEGAMOE_DEVICE float stage_as(const TokenRows& rows, int index, const RowTarget& target) {
  if constexpr (Tokens::kHasScales) return stage_token<8>(rows, index, WholeWarp(), target);
  copy_row<8>(Bf16Source::of(rows, index).values, lines_in<Tokens>(rows.k), WholeWarp(), target);
  return 1;
}

// Up to a warp's worth of a job's rows.
struct RowTurn {
  int expert;
  int index;  // of the first, among the expert's rows
  int row;    // where it goes
  int num_rows;

  MEGAMOE_DEVICE static RowTurn of(const RowJob& job, const TileTable& table, int row) {
    return {job.tile.expert, job.first_row - table.first_rows()[job.tile.expert], row, job.num_rows};
  }
  // Moves on, and returns whether any rows are left.
  MEGAMOE_DEVICE bool step(int rows) {
    index += rows;
    row += rows;
    return (num_rows -= rows) > 0;
  }
};

// Pulls rows from their home ranks into the inbox.
template <class Tokens, int kBatch, class Lanes>
MEGAMOE_DEVICE void pull_rows(const Rank& rank, const RouteTable& routes, const RowTurn& turn, Lanes lanes,
                              const Inbox& inbox) {
  if (lanes.row() < turn.num_rows) {
    const int row = turn.row + lanes.row();
    const auto [codes, scale] =
        routes.admit<Tokens>(rank, turn.expert, turn.index + lanes.row(), inbox, row, lanes.leads_row());
    copy_row<kBatch>(codes, lines_in<Tokens>(rank.shape.hidden), lanes, RowTarget::staged(inbox.tokens, row));
    // Stored last, so that its load travels with the row's.
    if (Tokens::kHasScales && lanes.leads_row()) inbox.tokens.scales[row] = scale;
  }
}

// A warp's loop over a queue of jobs. Drawing the next ticket early hides its round trip, but near the end of
// the queue it leaves one warp with two jobs and another with none, which matters where GEMMs wait for them.
template <class Run>
MEGAMOE_DEVICE void drain(const DeviceProtocol& protocol, Queue queue, uint32_t ticket, uint32_t num_jobs, Run run) {
  const WarpTeam warp;
  const bool draws_early = queue != Queue::kRestages;
  const auto draw = [&] { return warp.lane() == 0 ? protocol.draw(queue) : 0; };
  ticket = warp.first(ticket);
  while (ticket < num_jobs) {
    const uint32_t next = draws_early ? draw() : 0;
    run(int(ticket));
    ticket = warp.first(draws_early ? next : draw());
  }
}

}  // namespace megamoe
