// Pulls rows from their home ranks into the ring. A helper warp does, and the math warps take the first wave.
#pragma once

#include "kernels/fused/row_jobs.cuh"

namespace megamoe::kernels::fused {

// NVLink carries 350 GB/s and takes 2 us to answer, so 132 blocks each need over 5 KB in flight.
template <class Build>
MEGAMOE_DEVICE auto helper_copy(const Block<Build>& block) {
  if constexpr (Block<Build>::kPullWindowBytes > 0) {
    return CopyInSharedMemory<Block<Build>::kPullWindowBytes>{block.pipeline.ring_end()};
  } else {
    return CopyInRegisters<12 / Block<Build>::kPullers>();
  }
}

template <class Lanes, class Build>
MEGAMOE_DEVICE void pull(const Block<Build>& block, const RowTurn& turn, Lanes lanes) {
  pull_rows<typename Build::Tokens>(block.rank, block.tables().routes(), turn, lanes, block.inbox(),
                                    helper_copy(block));
}

template <class Build>
MEGAMOE_DEVICE int phase_of(const Block<Build>& block, const Tile& tile) {
  return block.protocol().phase_of(block.tables().tiles(), tile);
}

template <class Build>
MEGAMOE_DEVICE void pull_head_rows(const Block<Build>& block) {
  using Team = ThreadGroup<gemm::kMathWarps>;
  if (Team::read(block.ticket(Queue::kWorkers)) >= block.num_head_pullers()) return;
  block.record(Activity::kAwaitRouting);
  const auto draw = [&] { return block.protocol().draw(Queue::kHeadPulls); };
  int job = Team::renew(block.ticket(Queue::kHeadPulls), draw);
  block.await_plan();
  // A row gets as many lanes as one round allows, since each batch of its loads is a round trip.
  constexpr int kBlockLines = gemm::kMathWarps * WholeWarp::lines;
  const int num_rows = WarpTeam().first(block.schedule().head_rows);
  AnyRowLanes lanes{1, 0};
#pragma unroll 1
  while (lanes.lines < kBlockLines && 2 * lanes.lines * num_rows <= kBlockLines * block.num_head_pullers())
    lanes = {2 * lanes.lines, lanes.log_lines + 1};
  const int job_rows = lanes.rows_before(gemm::kMathWarps);
  while (job * job_rows < num_rows) {
    const uint32_t next = threadIdx.x == 0 ? draw() : 0;
    const int first_row = job * job_rows + lanes.rows_before(warp_index());
    const auto rows =
        RowJob::at(block.tables().tiles(), lesser(first_row, num_rows - 1), first_row < num_rows ? lanes.rows() : 0);
    if (WarpTeam().first(rows.num_rows) > 0) {
      // Head rows lie in the ring's first lap.
      const auto turn = RowTurn::of(rows, block.tables().tiles(), rows.first_row);
      pull_rows_once_ready<typename Build::Tokens>(
          block.rank, block.tables().routes(), turn, lanes, block.inbox(), CopyInRegisters<8>(), [&] {
            block.record(Activity::kAwaitPeers);
            block.protocol().await_peers_ready(WarpTeam(), phase_of(block, rows.tile));
            block.record(Activity::kPull, rows.tile.index);
          });
    }
    Team::sync();  // Warps may share a row.
    if (WarpTeam().first(rows.num_rows > 0 && lanes.line() == 0)) advance(block, rows, Progress::kPulled);
    job = Team::renew(block.ticket(Queue::kHeadPulls), [&] { return next; });
  }
}

// A block's second puller draws a first ticket of its own.
template <class Build>
MEGAMOE_DEVICE void pull_tokens(const Block<Build>& block, bool is_second) {
  using Tokens = typename Build::Tokens;
  const int first_row = block.schedule().head_rows;
  if (first_row == block.schedule().num_rows) return;
  int phase_seen = kOwnTokensPhase + 1;
  uint32_t ticket = block.ticket(Queue::kTransfers);
  if (is_second && WarpTeam().lane() == 0) ticket = block.protocol().draw(Queue::kTransfers);
  for_each_row_job(block, Queue::kTransfers, ticket, first_row, block.rank.shape.hidden * sizeof(typename Tokens::Code),
                   block.rank.num_workers * Block<Build>::kPullers, [&](const RowJob& job, auto lanes) {
                     if (const int phase = phase_of(block.rematerialized(), job.tile); phase < phase_seen) {
                       block.record(Activity::kAwaitPeers);
                       block.rematerialized().protocol().await_peers_ready(WarpTeam(), phase);
                       phase_seen = phase;
                     }
                     block.record(Activity::kAwaitRing, job.tile.index);
                     block.rematerialized().protocol().await_ring_row(
                         block.schedule(), block.rematerialized().tables().tiles(), job.first_row);
                     block.record(Activity::kPull, job.tile.index);
                     RowTurn turn = ring_turn(block.rematerialized(), job);
#pragma unroll 1
                     do {
                       pull(block.rematerialized(), turn, lanes);
                     } while (turn.step(lanes.rows));
                     advance(block.rematerialized(), job, Progress::kPulled);
                   });
}

}  // namespace megamoe::kernels::fused
