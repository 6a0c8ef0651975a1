// Moving rows between ranks, a warp at a time.
#pragma once

#include "device/staging.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/copy.cuh"

namespace megamoe {

// Copies a row of 128-byte lines, kBatch chunks a lane in flight. Each eight lanes take runs of kBatch lines in turn,
// since loads a constant apart need the least code.
template <int kBatch, class Lanes>
MEGAMOE_DEVICE void copy_row(const void* row, int num_lines, Lanes lanes, const RowTarget& target) {
  const int first_line = lanes.line() * kBatch, lines_per_batch = lanes.lines * kBatch;
  const uint4* from = static_cast<const uint4*>(row) + first_line * kChunksPerBlock + lanes.chunk();
  auto to = target.cursor(first_line, lanes.chunk(), 1);
#pragma unroll 1
  for (int left = num_lines - first_line; left > 0; left -= lines_per_batch) {
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (i < left) chunks[i] = __ldcg(from + i * kChunksPerBlock);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) to.put(chunks[i], i < left);
    to.at += (lines_per_batch - kBatch) * to.stride;
    from += lines_per_batch * kChunksPerBlock;
  }
}

template <int kBatch>
struct CopyInRegisters {
  template <class Lanes>
  MEGAMOE_DEVICE void operator()(const void* row, int num_lines, Lanes lanes, const RowTarget& target) const {
    copy_row<kBatch>(row, num_lines, lanes, target);
  }
};

// The same with kBytes in flight, for a warp with few registers. Each lane has its own places in the window.
template <uint32_t kBytes>
struct CopyInSharedMemory {
  uint32_t window;

  template <class Lanes>
  MEGAMOE_DEVICE void operator()(const void* row, int num_lines, Lanes lanes, const RowTarget& target) const {
    constexpr int kBatch = 4, kPitch = kWarpThreads * kChunkBytes, kBatches = kBytes / kPitch / kBatch;
    const int first_line = lanes.line() * kBatch, lines_per_batch = lanes.lines * kBatch;
    const uint4* from = static_cast<const uint4*>(row) + first_line * kChunksPerBlock + lanes.chunk();
    auto to = target.cursor(first_line, lanes.chunk(), 1);
    const auto place = [&](uint32_t batch, int i) {
      return window + (batch % kBatches * kBatch + i) * kPitch + WarpTeam().lane() * kChunkBytes;
    };
    const auto lines_from = [&](int batch) { return num_lines - first_line - batch * lines_per_batch; };
    // The first turns only request.
#pragma unroll 1
    for (int batch = -kBatches; batch < 0 || lines_from(batch) > 0; ++batch) {
      if (batch >= 0) {
        ptx::await_copies<kBatches - 1>();
        uint4 chunks[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) chunks[i] = ptx::load_shared<uint4>(place(batch, i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) to.put(chunks[i], i < lines_from(batch));
        to.at += (lines_per_batch - kBatch) * to.stride;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (i < lines_from(batch + kBatches)) ptx::copy_async(place(batch, i), from + i * kChunksPerBlock, true);
      ptx::commit_copies();
      from += lines_per_batch * kChunksPerBlock;
    }
  }
};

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

template <class Tokens, class Lanes, class Copy>
MEGAMOE_DEVICE void pull_token(const Rank& rank, const RowOrigin& origin, int token, Lanes lanes, const Inbox& inbox,
                               int row, Copy copy) {
  const auto [codes, scale] = origin.token<Tokens>(rank, token);
  copy(codes, lines_in<Tokens>(rank.shape.hidden), lanes, RowTarget::staged(inbox.tokens, row));
  // Stored last, so that its load travels with the row's.
  if (Tokens::kHasScales && lanes.leads_row()) inbox.tokens.scales[row] = scale;
}

// Pulls rows from their home ranks into the inbox.
template <class Tokens, class Lanes, class Copy>
MEGAMOE_DEVICE void pull_rows(const Rank& rank, const RouteTable& routes, const RowTurn& turn, Lanes lanes,
                              const Inbox& inbox, Copy copy) {
  if (lanes.row() < turn.num_rows) {
    const RowOrigin origin = routes.origin_of(rank, turn.expert, turn.index + lanes.row());
    const Route route = origin.route(rank);
    if (lanes.leads_row()) origin.admit(rank, route, inbox, turn.row + lanes.row());
    pull_token<Tokens>(rank, origin, origin.token_index(rank, route), lanes, inbox, turn.row + lanes.row(), copy);
  }
}

// The same with await_ready() first, and a round trip fewer from a rank that has one token. All its routes lie among
// the first topk, so for those, token 0 is fetched beside the route. If that names another, it is fetched over it.
template <class Tokens, class Lanes, class Copy, class Await>
MEGAMOE_DEVICE void pull_rows_once_ready(const Rank& rank, const RouteTable& routes, const RowTurn& turn, Lanes lanes,
                                         const Inbox& inbox, Copy copy, Await await_ready) {
  const RowOrigin origin = routes.origin_of(rank, turn.expert, turn.index + lesser(lanes.row(), turn.num_rows - 1));
  await_ready();
  if (lanes.row() < turn.num_rows) {
    Route route = origin.route(rank);
    int token = !origin.is_shared && origin.position < rank.shape.topk ? 0 : -1;
#pragma unroll 1
    while (true) {
      if (token >= 0) pull_token<Tokens>(rank, origin, token, lanes, inbox, turn.row + lanes.row(), copy);
      ptx::pin(route.slot);  // Or the guess would wait for it.
      const int named = origin.token_index(rank, route);
      if (named == token) break;
      token = named;
    }
    if (lanes.leads_row()) origin.admit(rank, route, inbox, turn.row + lanes.row());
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
