// The fused call. Each worker has three threads, for the GPU block's math warps and two movers.
#include "cpu/backend.h"
#include "cpu/multiply.h"
#include "cpu/worker.h"

namespace megamoe::cpu {
namespace {

constexpr int kMovers = 2;

template <class Tokens>
class FusedWorker : Worker {
 public:
  FusedWorker(const Rank& rank, const FusedCall& call) : Worker(rank, CallKind::kFused), call_(call) {}

  void run(int worker, std::span<SpareThread> movers) {
    publish_inputs<Tokens>(call_.inputs);
    receive_routing(call_.shared_rows());
    if (worker == 0) protocol.send_identity(SoloTeam(), call_.identity_source);  // as late as on the GPU
    protocol.check_identities(SoloTeam());
    schedule_ = Schedule::of(rank.shape, tables().tiles(), rank.layout.ring_rows, rank.num_workers, call_.up.num_rows,
                             call_.shared_up.num_rows);
    if (worker == 0) protocol.finish_check(schedule_);
    const int head_rows = schedule_.head_rows;
    const auto play = [&](int role) {
      if (role == 1 || (role == 2 && !Tokens::kHasScales))
        return pull_rows(Queue::kTransfers, head_rows, schedule_.num_rows);
      if (role == 2) return restage_activations();
      pull_rows(Queue::kHeadPulls, 0, head_rows);
      run_gemms();
      sum(call_.inputs.routing, call_.shared, call_.y, worker);
    };
    run_on(movers, failing_rank_on_error(rank, play));
    if (protocol.leave(SoloTeam(), schedule_.num_tiles) && protocol.has_failed()) call_.mark_failed(SoloTeam());
  }

 private:
  Inbox inbox() const { return rank.ring_inbox(schedule_.ring_capacity()); }
  StagedRows staged_activations() const { return rank.ring_staged_activations(schedule_.ring_capacity()); }

  bool is_shared(const Tile& tile) { return tables().tiles().is_shared(tile.expert); }
  const PackedWeights& weights(Layer layer, const Tile& tile) { return call_.weights(layer, is_shared(tile)); }
  int expert_in_weights(const Tile& tile) { return tables().tiles().expert_in_weights(tile.expert); }

  template <class Run>
  void for_each_row_job(Queue queue, int first_row, int end_row, Progress progress, Run run) {
    const int row_bytes = progress == Progress::kPulled ? rank.shape.hidden : rank.shape.intermediate;
    const int job_rows = rows_per_job(end_row - first_row, row_bytes, rank.num_workers);
    drain(queue, (end_row - first_row) / job_rows, [&](int index) {
      const auto job = RowJob::at(tables().tiles(), first_row + index * job_rows, job_rows);
      if (job.num_rows == 0) return;
      run(job);
      protocol.advance(job.tile.index, progress, job.num_rows);
    });
  }

  void pull_rows(Queue queue, int first_row, int end_row) {
    for_each_row_job(queue, first_row, end_row, Progress::kPulled, [&](const RowJob& job) {
      protocol.await_ring_row(schedule_, tables().tiles(), job.first_row);
      pull<Tokens>(job, inbox(), schedule_.ring_row(job));
    });
  }

  void restage_activations() {
    for_each_row_job(Queue::kRestages, 0, schedule_.num_rows, Progress::kRestaged, [&](const RowJob& job) {
      protocol.await_activations(schedule_, tables().tiles(), job.tile);
      const int k = weights(Layer::kDown, job.tile).k;
      for (int row = schedule_.ring_row(job); row < schedule_.ring_row(job) + job.num_rows; ++row)
        stage(read_row(ring_activations(rank), row, k), staged_activations(), row);
    });
  }

  void run_gemms() {
    // Ticket 0 exists even in a call with no items; its holder does what a call does once.
    drain(Queue::kGemms, greater(schedule_.num_items, 1), [&](int ticket) {
      if (ticket == 0 && call_.statistics) tables().tiles().add_counts_to(SoloTeam(), call_.statistics);
      if (schedule_.num_items == 0) return;
      const auto [layer, item] = schedule_.item(tables().tiles(), ticket);
      const int up_blocks = schedule_.up_of(is_shared(item.tile)).row_blocks;
      protocol.await_operand<Tokens>(layer, item.tile.index, item.tile.num_rows, up_blocks, [] {});
      if (layer == Layer::kUp) {
        multiply_up(item);
      } else {
        multiply_down(item);
      }
      protocol.finish_gemm(schedule_, layer, item.tile.index, item.num_blocks);
    });
  }

  void multiply_up(const GemmItem& item) {
    const int first_row = schedule_.ring_row(item.tile);
    multiply(weights(Layer::kUp, item.tile), inbox().tokens, nullptr, first_row, expert_in_weights(item.tile), item,
             [&](int token, int weight_row, const Bf16* outputs) {
               const bool is_gated = call_.activation.is_gated();
               const int row = first_row + token, num_groups = is_gated ? 1 : 2;
               for (int i = 0; i < num_groups; ++i, outputs += kGroupK)
                 store(activate(outputs, outputs + is_gated * kGroupK, inbox().routing_weights[row], call_.activation),
                       row, weight_row / kSlabRows * num_groups + i);
             });
  }

  void store(const GroupValues& activations, int row, int group) {
    if (!Tokens::kHasScales) return store_group(activations, staged_activations(), row, group);
    const Group quantized = quantize(activations);
    const size_t at = rank.activation_group(row, group);
    memcpy(rank.own(rank.layout.activations) + at * kGroupK, quantized.codes, kGroupK);
    rank.own(rank.layout.activation_exponents)[at] = scale_to_exponent(quantized.scale);
  }

  void multiply_down(const GemmItem& item) {
    const int first_row = schedule_.ring_row(item.tile);
    multiply(weights(Layer::kDown, item.tile), staged_activations(), inbox().routing_weights, first_row,
             expert_in_weights(item.tile), item, [&](int token, int weight_row, const Bf16* outputs) {
               const Home home = inbox().homes[first_row + token];
               Bf16* row = is_shared(item.tile) ? call_.shared_result_row(home) : rank.pushed_row(home);
               std::copy_n(outputs, kSlabRows, row + weight_row);
             });
  }

  const FusedCall& call_;
  Schedule schedule_;
};

}  // namespace

void CpuBackend::fused(const Rank& rank, const FusedCall& call) const {
  std::vector<SpareThread> movers(kMovers * rank.num_workers);
  with_tokens(tokens_for(call.up.encoding), [&]<class Tokens>(Tokens) {
    run_workers(rank,
                [&](int worker) { FusedWorker<Tokens>(rank, call).run(worker, {&movers[kMovers * worker], kMovers}); });
  });
}

}  // namespace megamoe::cpu
