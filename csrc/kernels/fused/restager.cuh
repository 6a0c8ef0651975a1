// The helper warp that puts a finished tile's activations under one scale a row, for GEMM 2.
#pragma once

#include "kernels/fused/row_jobs.cuh"

namespace megamoe::kernels::fused {

template <class Lanes, class Build>
MEGAMOE_DEVICE void restage(const Block<Build>& block, const RowTurn& turn, Lanes lanes, bool active) {
  __syncwarp();
  // A job lies within eight aligned rows, so lanes past its end convert padding, which nothing uses.
  const int row = turn.row + lanes.row();
  const StagedRows to = block.rank.ring_staged_activations(block.schedule().ring_capacity());
  const TokenRows from = ring_activations(block.rank);
  const int k = block.call.weights(Layer::kDown, block.tables().tiles().is_shared(turn.expert)).k;
  const float scale =
      stage_row<4>(Fp8Source<TokenFormat::kFp8Ue8m0>::of(from, row), k, lanes, RowTarget::staged(to, row), active);
  if (active && lanes.leads_row()) to.scales[row] = scale;
}

// The puller joins in when it has finished, with a ticket of its own.
template <class Build>
MEGAMOE_DEVICE void restage_activations(const Block<Build>& block, bool joins_late) {
  bool is_prefetch = !joins_late;
  uint32_t first = block.ticket(Queue::kRestages);
  if (joins_late && WarpTeam().lane() == 0) first = block.protocol().draw(Queue::kRestages);
  for_each_row_job(
      block, Queue::kRestages, first, 0, block.rank.shape.intermediate,
      WarpTeam().first(block.schedule().num_restagers(block.rank.num_workers)), [&](const RowJob& job, auto lanes) {
        block.record(Activity::kAwaitGemm1, job.tile.index);
        RowTurn turn = ring_turn(block.rematerialized(), job);
    // The first turn runs once without effect, to fetch this code while there is time.
#pragma unroll 1
        for (bool arrived = false;; is_prefetch = false) {
          if (!is_prefetch && !arrived) {
            block.rematerialized().protocol().await_activations(block.schedule(), block.tables().tiles(), job.tile);
            block.record(Activity::kRestage, job.tile.index);
            arrived = true;
          }
          restage(block.rematerialized(), turn, lanes, arrived);
          if (arrived && !turn.step(lanes.rows)) break;
        }
        advance(block.rematerialized(), job, Progress::kRestaged);
      });
}

}  // namespace megamoe::kernels::fused
