// What each warp of the fused kernel does.
#pragma once

#include "device/inputs.cuh"
#include "device/sum.cuh"
#include "device/transfer.cuh"
#include "gemm/loader.cuh"
#include "gemm/math.cuh"

namespace megamoe::kernels {

// The start of a block's shared memory. The tables follow it, and then the ring of stages.
struct FusedShared {
  gemm::PipelineStorage pipeline;
  Schedule schedule;
  InputState inputs;
  Stamp call;
  uint32_t tickets[int(Queue::kCount)];
  int marks_recorded[int(Track::kCount)];
  bool routing_lost;
};

template <class Build>
class FusedBlock {
  static constexpr bool kWithShared = Build::has(kSharedExpert);

 public:
  MEGAMOE_DEVICE FusedBlock(const Rank& rank, const FusedCall& call, FusedShared& shared)
      : rank_(rank),
        call_(call),
        shared_(shared),
        pipeline_(shared.pipeline, tables().end(), Build::MainLoop::shared_bytes()),
        record_(call.timeline, shared.marks_recorded) {}

  // All threads. The first ticket of the queues that every block uses is drawn here, so that the round trips overlap.
  MEGAMOE_DEVICE void enter() const {
    record_.start();
    if (warp_index() == 1 && WarpTeam().lane() < int(Queue::kHeadPulls))
      ticket(Queue(WarpTeam().lane())) = DeviceProtocol::draw(rank_, Queue(WarpTeam().lane()));
    if (threadIdx.x == 2 * kWarpThreads) {
      shared_.call = DeviceProtocol::current_call(rank_, CallKind::kFused);
      shared_.routing_lost = false;
    }
    if (warp_index() == 3) prefetch_inputs();
    pipeline_.init(rank_.timeout_ns);
    __syncthreads();
  }

  // Math warps.

  MEGAMOE_DEVICE void publish_inputs() const {
    megamoe::publish_inputs<gemm::kMathWarps>(rank_, protocol(), call_.inputs, shared_.inputs, tables(), record_);
  }

  MEGAMOE_DEVICE void check_alone() const {
    protocol().check_alone(ThreadGroup<gemm::kMathWarps>::read(ticket(Queue::kWorkers)));
    __syncwarp();
  }

  MEGAMOE_DEVICE void publish_long_rows() const {
    megamoe::publish_long_rows<gemm::kMathWarps>(rank_, protocol(), call_.inputs, shared_.inputs, record_);
  }

  MEGAMOE_DEVICE void pull_head_rows() const {
    using Team = ThreadGroup<gemm::kMathWarps>;
    if (Team::read(ticket(Queue::kWorkers)) >= num_head_pullers()) return;
    record_(Activity::kAwaitRouting);
    const auto draw = [&] { return protocol().draw(Queue::kHeadPulls); };
    int job = Team::renew(ticket(Queue::kHeadPulls), draw);
    await_plan();
    // A warp takes several rows if that saves a round.
    const int num_rows = WarpTeam().first(schedule().head_rows), per_round = num_head_pullers() * gemm::kMathWarps;
    const AnyRowLanes lanes{num_rows <= per_round ? 4 : num_rows <= 2 * per_round ? 2 : 1};
    const int job_rows = lanes.rows() * gemm::kMathWarps;
    while (job * job_rows < num_rows) {
      const uint32_t next = threadIdx.x == 0 ? draw() : 0;
      const int first_row = job * job_rows + warp_index() * lanes.rows();
      const auto rows =
          RowJob::at(tables().tiles(), lesser(first_row, num_rows - 1), first_row < num_rows ? lanes.rows() : 0);
      if (WarpTeam().first(rows.num_rows) > 0) {
        record_(Activity::kAwaitPeers);
        if (is_shared(rows.tile)) {
          protocol().await_own_inputs();
          __syncwarp();
        } else {
          protocol().await_peers_ready(WarpTeam());
        }
        record_(Activity::kPull, rows.tile.index);
        // Head rows lie in the ring's first lap.
        pull<8>(RowTurn::of(rows, tables().tiles(), rows.first_row), lanes);
        advance(rows, Progress::kPulled);
      }
      job = Team::renew(ticket(Queue::kHeadPulls), [&] { return next; });
    }
  }

  MEGAMOE_DEVICE void multiply() const {
    gemm::run_tasks<Build>(pipeline_, ItemSource{*this}, record_,
                           [&](const gemm::Task& task, const gemm::OutputSlab& slab) {
                             if (task.layer == Layer::kUp) {
                               store_activations(slab, task.first_row);
                             } else {
                               slab.store(call_.down, [&](int token) {
                                 const Home home = slab.tag<Home>(token);
                                 return task.is_shared ? call_.shared_result_row(home) : rank_.result_row(home);
                               });
                             }
                           });
  }

  MEGAMOE_DEVICE void sum() const {
    sum_results<2>(rank_, protocol(), call_.inputs.routing, kWithShared && call_.has_shared() ? call_.y : nullptr,
                   call_.y, warp_index() * gridDim.x + blockIdx.x, gridDim.x * gemm::kMathWarps, record_);
    record_(Activity::kNone);
  }

  // Helper warps.

  // All but the loader, which gets ready meanwhile.
  MEGAMOE_DEVICE void plan() const {
    constexpr int kPlanners = gemm::kWarpgroupThreads - kWarpThreads;
    const int thread = threadIdx.x - (gemm::kBlockThreads - kPlanners);
    if (thread >= kPlanners - kWarpThreads) prefetch_bookkeeping();
    record_(Activity::kAwaitRouting);
    if (!protocol().receive_route_offsets(tables().routes(), thread, kPlanners)) shared_.routing_lost = true;
    ptx::barrier_sync(gemm::kPlannerBarrier, kPlanners);
    if (warp_index() == gemm::kMathWarps + 1) {
      record_(Activity::kPlan);
      tables().routes().tile(WarpTeam(), rank_.shape, !shared_.routing_lost, tables().tiles(),
                             Build::MainLoop::kTileRows, call_.shared_rows());
      if (thread == 0)
        shared_.schedule = Schedule::of(rank_.shape, tables().tiles(), rank_.layout.ring_rows, rank_.num_workers,
                                        call_.shared_down.k, Build::pairing());
      __syncwarp();
      pipeline_.planned().arrive(0);
    }
    await_plan();
    record_(Activity::kNone);
  }

  MEGAMOE_DEVICE void load_operands() const {
    if (WarpTeam().lane() != 0) return;
    pipeline_.post_code_prefetch(code_prefetch());
    ItemSource source{*this, ticket(Queue::kGemms)};
    gemm::Loader<Build> loader(pipeline_);
    record_(Activity::kAwaitRouting);
    await_plan();
    record_(Activity::kPlan);
    loader.run(source);
    record_(Activity::kNone);
  }

  // One block does what a call does once.
  MEGAMOE_DEVICE void account_for_call() const {
    if (ticket(Queue::kGemms) != 0) return;
    protocol().send_identity(WarpTeam(), call_.identity_source);
    if (call_.statistics) tables().tiles().add_counts_to(WarpTeam(), call_.statistics);
    protocol().check_identities(WarpTeam());
    if (WarpTeam().lane() == 0) protocol().finish_check(schedule());
    __syncwarp();
  }

  MEGAMOE_DEVICE void report_progress() const {
    if (WarpTeam().lane() != 0) return;
    gemm::report_tasks(pipeline_, [&](const gemm::Task& task) {
      record_(Activity::kSignal, task.tile);
      protocol().finish_gemm(schedule(), task.layer, task.tile, task.num_blocks);
      record_(Activity::kNone);
    });
  }

  MEGAMOE_DEVICE void pull_tokens() const {
    const int first_row = schedule().head_rows;
    if (first_row == schedule().num_rows) return;
    record_(Activity::kAwaitPeers);
    // The shared expert's rows come first, and do not wait for the peers.
    bool peers_ready = !kWithShared;
    if constexpr (kWithShared) {
      protocol().await_own_inputs();
      __syncwarp();
    } else {
      protocol().await_peers_ready(WarpTeam());
    }
    for_each_row_job(Queue::kTransfers, ticket(Queue::kTransfers), first_row, rank_.shape.hidden, rank_.num_workers,
                     [&](const RowJob& job, auto lanes) {
                       if (!peers_ready && !is_shared(job.tile)) {
                         record_(Activity::kAwaitPeers);
                         rematerialized().protocol().await_peers_ready(WarpTeam());
                         peers_ready = true;
                       }
                       record_(Activity::kAwaitRing, job.tile.index);
                       rematerialized().protocol().await_ring_row(schedule(), rematerialized().tables().tiles(), job.first_row);
                       record_(Activity::kPull, job.tile.index);
                       RowTurn turn = rematerialized().ring_turn(job);
#pragma unroll 1
                       do {
                         rematerialized().template pull<6>(turn, lanes);
                       } while (turn.step(lanes.rows));
                       rematerialized().advance(job, Progress::kPulled);
                     });
  }

  // The puller joins in when it has finished, with a ticket of its own.
  MEGAMOE_DEVICE void restage_activations(bool joins_late) const {
    bool is_prefetch = !joins_late;
    uint32_t first = ticket(Queue::kRestages);
    if (joins_late && WarpTeam().lane() == 0) first = protocol().draw(Queue::kRestages);
    for_each_row_job(Queue::kRestages, first, 0, rank_.shape.intermediate,
                     WarpTeam().first(schedule().num_restagers(rank_.num_workers)), [&](const RowJob& job, auto lanes) {
                       record_(Activity::kAwaitGemm1, job.tile.index);
                       RowTurn turn = rematerialized().ring_turn(job);
      // The first turn runs once without effect, to fetch this code while there is time.
#pragma unroll 1
                       for (bool arrived = false;; is_prefetch = false) {
                         if (!is_prefetch && !arrived) {
                           rematerialized().protocol().await_activations(schedule(), tables().tiles(), job.tile);
                           record_(Activity::kRestage, job.tile.index);
                           arrived = true;
                         }
                         rematerialized().restage(turn, lanes, arrived);
                         if (arrived && !turn.step(lanes.rows)) break;
                       }
                       rematerialized().advance(job, Progress::kRestaged);
                     });
  }

  // The reporter has seen the math warps finish their tasks, and their sums need no counter.
  MEGAMOE_DEVICE void leave() const {
    record_(Activity::kNone);
    __syncwarp();
    ptx::barrier_sync(gemm::kHelperBarrier, gemm::kWarpgroupThreads);
    if (warp_index() != gemm::kMathWarps) return;
    const bool is_last = protocol().leave(WarpTeam(), schedule().num_tiles);
    if (kWithShared && is_last && protocol().has_failed()) call_.mark_failed(WarpTeam());
  }

 private:
  MEGAMOE_DEVICE FusedBlock(const Rank& rank, const FusedCall& call, FusedShared& shared,
                            const gemm::Pipeline& pipeline)
      : rank_(rank), call_(call), shared_(shared), pipeline_(pipeline), record_(call.timeline, shared.marks_recorded) {}

  struct ItemSource {
    const FusedBlock& block;
    uint32_t ticket;

    MEGAMOE_DEVICE void draw() { ticket = block.protocol().draw(Queue::kGemms); }

    MEGAMOE_DEVICE void post_next(gemm::Loader<Build>& loader) const {
      const Schedule& schedule = block.schedule();
      if (ticket >= schedule.num_items) return loader.finish();
      const auto [layer, item] = schedule.item(block.tables().tiles(), ticket);
      loader.post(layer, item, block.tables().tiles(), block.call_.weights(layer, block.is_shared(item.tile)),
                  schedule.ring_row(item.tile), schedule.memory_share(ticket, block.rank_.num_workers));
    }

    MEGAMOE_DEVICE gemm::Operands operands(const gemm::Task& task) const {
      const Inbox inbox = block.rank_.ring_inbox(block.schedule().ring_capacity());
      const bool is_shared = kWithShared && task.is_shared;
      if (task.layer == Layer::kUp)
        return {block.call_.weights(Layer::kUp, is_shared), inbox.tokens, inbox.routing_weights, nullptr};
      return {block.call_.weights(Layer::kDown, is_shared), block.rank_.ring_staged_activations(inbox.tokens.capacity),
              inbox.homes, inbox.routing_weights};
    }

    template <class Meanwhile>
    MEGAMOE_DEVICE void await_tokens(const gemm::Task& task, Meanwhile meanwhile) const {
      block.record_(Activity::kAwaitTokens, task.tile);
      block.protocol().await_operand(task.layer, task.tile, task.num_rows, meanwhile);
      block.record_(Activity::kLoad, task.tile);
    }
  };

  // An opaque copy. Without it the compiler hoists every address out of a mover's loops, and spills it.
  MEGAMOE_DEVICE FusedBlock rematerialized() const { return {(&rank_)[ptx::opaque_zero()], call_, shared_, pipeline_}; }
  MEGAMOE_DEVICE DeviceProtocol protocol() const { return {rank_, shared_.call}; }
  MEGAMOE_DEVICE const Schedule& schedule() const { return shared_.schedule; }
  MEGAMOE_DEVICE uint32_t& ticket(Queue queue) const {
    return queue == Queue::kInputs ? shared_.inputs.ticket : shared_.tickets[int(queue)];
  }
  MEGAMOE_DEVICE void await_plan() const { pipeline_.planned().await(0); }

  MEGAMOE_DEVICE CallTables tables() const { return {reinterpret_cast<int*>(&shared_ + 1), rank_.shape, kWithShared}; }
  MEGAMOE_DEVICE bool is_shared(const Tile& tile) const { return tables().tiles().is_shared(tile.expert); }

  // In a light call the first half of the blocks to enter pull, while the others prefetch code.
  MEGAMOE_DEVICE int num_head_pullers() const {
    return call_.estimate.is_light ? (rank_.num_workers + 1) / 2 : rank_.num_workers;
  }

  // Blocks prefetch different parts, because each can fetch only about 2 KB of cold code a microsecond.
  MEGAMOE_DEVICE gemm::Task code_prefetch() const {
    const uint32_t worker = ticket(Queue::kWorkers);
    const bool is_free = worker >= num_head_pullers();
    // Half of the free blocks take a main loop: for either width and either GEMM, its last stage or a whole one.
    if (Build::MainLoop::kPrefetchesCode && is_free && worker & 2) {
      const PackedWeights& weights =
          call_.weights(Layer(worker / 4 % 2), kWithShared && call_.has_shared() && worker & 16);
      return gemm::Task::code_prefetch(Layer::kDown, call_.estimate.tile_rows[worker & 1],
                                   worker & 8 ? 0 : weights.k_blocks(), Build::known(weights.encoding));
    }
    // SwiGLU is long, and in a light call would keep a puller from its first GEMM.
    const bool activates = worker % 4 == 0 && (is_free || !call_.estimate.is_light);
    return gemm::Task::code_prefetch(activates ? Layer::kUp : Layer::kDown);
  }

  // Whichever block gets a job will find its first inputs in L2.
  MEGAMOE_DEVICE void prefetch_inputs() const {
    const auto& [x, routing, jobs] = call_.inputs;
    const int token = blockIdx.x * jobs.tokens_per_job, slot = blockIdx.x * 16;
    if (WarpTeam().lane() != 0) return;
    if (slot < routing.num_tokens * rank_.shape.topk) {
      ptx::prefetch_line(static_cast<const int32_t*>(routing.ids) + (routing.ids_are_64_bit ? 2 : 1) * slot);
      ptx::prefetch_line(routing.weights + slot);
    }
    if (token < routing.num_tokens) prefetch_tokens(x, token, 1);
  }

  // Once weights are streaming, a miss on a counter or a half-written sector waits behind them all.
  MEGAMOE_DEVICE void prefetch_bookkeeping() const {
    const BufferLayout& layout = rank_.layout;
    const size_t at = (blockIdx.x * kWarpThreads + WarpTeam().lane()) * 128;
    if (at < lesser(layout.outbox.offset,
                    layout.routes.offset + call_.inputs.routing.num_tokens * rank_.shape.topk * sizeof(Route)))
      ptx::prefetch_line(rank_.symmetric[rank_.index] + at);
    if (at < layout.tokens.offset) ptx::prefetch_line(rank_.scratch + at);
  }

  template <class Run>
  MEGAMOE_DEVICE void for_each_row_job(Queue queue, uint32_t first_ticket, int first_row, int row_bytes, int num_movers,
                                       Run run) const {
    const WarpTeam warp;
    const int num_rows = warp.first(schedule().num_rows - first_row),
              job_rows = rows_per_job(num_rows, row_bytes, num_movers);
    with_row_lanes(job_rows, [&](auto lanes) {
      drain(protocol(), queue, first_ticket, num_rows / job_rows, [&](int index) {
        const auto job = RowJob::at(rematerialized().tables().tiles(), first_row + index * job_rows, job_rows);
        if (job.num_rows > 0) run(job, lanes);
      });
    });
  }

  MEGAMOE_DEVICE void advance(const RowJob& job, Progress what) const {
    __syncwarp();
    record_(Activity::kSignal, job.tile.index);
    if (WarpTeam().lane() == 0) protocol().advance(job.tile.index, what, job.num_rows);
    record_(Activity::kNone);
  }

  MEGAMOE_DEVICE RowTurn ring_turn(const RowJob& job) const {
    return RowTurn::of(job, tables().tiles(), schedule().ring_row(job));
  }

  template <int kBatch, class Lanes>
  MEGAMOE_DEVICE void pull(const RowTurn& turn, Lanes lanes) const {
    pull_rows<kBatch>(rank_, tables().routes(), turn, lanes, rank_.ring_inbox(schedule().ring_capacity()));
  }

  template <class Lanes>
  MEGAMOE_DEVICE void restage(const RowTurn& turn, Lanes lanes, bool active) const {
    __syncwarp();
    // A job lies within eight aligned rows, so lanes past its end convert padding, which nothing uses.
    const int row = turn.row + lanes.row();
    const StagedRows to = rank_.ring_staged_activations(schedule().ring_capacity());
    const TokenRows from = ring_activations(rank_);
    const int k = call_.weights(Layer::kDown, tables().tiles().is_shared(turn.expert)).k;
    const float scale =
        stage_row<4>(Fp8Source<TokenFormat::kFp8Ue8m0>::of(from, row), k, lanes, RowTarget::staged(to, row), active);
    if (active && lanes.leads_row()) to.scales[row] = scale;
  }

  MEGAMOE_DEVICE void store_activations(const gemm::OutputSlab& slab, int first_row) const {
    const auto store = [&](int token, int half, const Piece& piece, bool exists) {
      const size_t at = rank_.activation_group(first_row + token, slab.first_weight_row / kSlabRows);
      auto* codes = reinterpret_cast<uint4*>(rank_.own(rank_.layout.activations)) + 2 * at + half;
      ptx::store_global_if(exists, codes, bits_as<uint4>(piece.codes));
      ptx::store_global_if(exists && half == 0, rank_.own(rank_.layout.activation_exponents) + at,
                           scale_to_exponent(piece.scale));
    };
    with_activation(call_.activation, [&](auto function) { slab.activate_groups(function, store); });
  }

  const Rank& rank_;
  const FusedCall& call_;
  FusedShared& shared_;
  const gemm::Pipeline pipeline_;
  const typename Build::Recorder record_;
};

}  // namespace megamoe::kernels
