// Moving rows between ranks, a warp at a time.
#pragma once

#include "device/staging.cuh"

namespace megamoe {

// Copies a row of 128-byte lines, kBatch chunks a lane in flight.
template <int kBatch, class Lanes, class Store>
MEGAMOE_DEVICE void copy_row(const void* from, int num_lines, Lanes lanes, Store store) {
#pragma unroll 1
  for (int first = lanes.line(); first < num_lines; first += kBatch * lanes.lines) {
    const uint4* source = static_cast<const uint4*>(from) + first * kChunksPerBlock + lanes.chunk();
    uint4 chunks[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * lanes.lines < num_lines) chunks[i] = __ldcg(source + i * lanes.lines * kChunksPerBlock);
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * lanes.lines < num_lines) store(first + i * lanes.lines, lanes.chunk(), chunks[i]);
  }
}

// Pulls a job's rows from their home ranks into the inbox, from row `inbox_row` on.
template <int kBatch, class Lanes>
MEGAMOE_DEVICE void pull_rows(const Rank& rank, const RouteTable& routes, const TileTable& table, const RowJob& job,
                              Lanes lanes, const Inbox& inbox, int inbox_row) {
  if (lanes.row() < job.num_rows) {
    const int expert = job.tile.expert, row = inbox_row + lanes.row();
    const int index = job.first_row + lanes.row() - table.first_rows()[expert];
    const Fp8* codes = routes.admit(rank, expert, index, inbox, row, lanes.leads_row());
    copy_row<kBatch>(codes, rank.shape.hidden / kBlockK, lanes, StoreStaged{inbox.tokens, row});
  }
  __syncwarp();
}

// A warp's loop over a queue of jobs. The next ticket is drawn early, to hide its round trip.
template <class Run>
MEGAMOE_DEVICE void drain(const DeviceProtocol& protocol, Queue queue, uint32_t ticket, uint32_t num_jobs, Run run) {
  const WarpTeam warp;
  ticket = warp.first(ticket);
  while (ticket < num_jobs) {
    const uint32_t next = warp.lane() == 0 ? protocol.draw(queue) : 0;
    run(int(ticket));
    ticket = warp.first(next);
  }
}

}  // namespace megamoe
