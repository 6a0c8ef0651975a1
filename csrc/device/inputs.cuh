// The sender's half of a dispatch: sort this rank's slots by expert, and stage its tokens where
// peers can pull them.
#pragma once

#include "device/recorder.cuh"
#include "device/staging.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"

namespace megamoe {

// The first kWarps warps of a block, working together.
template <int kWarps>
struct Crew {
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kBarrier = 1;

  MEGAMOE_DEVICE static void sync() { ptx::barrier_sync(kBarrier, kThreads); }

  // The shuffle tells the compiler that a loop on the ticket does not diverge.
  MEGAMOE_DEVICE static int read(const uint32_t& ticket) { return WarpTeam().first(ticket); }

  // Thread 0 replaces a ticket in shared memory, once everyone has finished with the last.
  template <class Next>
  MEGAMOE_DEVICE static int renew(uint32_t& ticket, Next next) {
    sync();
    if (threadIdx.x == 0) ticket = next();
    sync();
    return read(ticket);
  }
};

// Splits a crew between rows, for stage_row(). A lone warp on a long row would take several microseconds.
template <int kWarps>
struct CrewLanes {
  int warps;  // on each row: a power of two
  int lines;
  int* scratch;  // shared, a word for each warp

  MEGAMOE_DEVICE static CrewLanes of(int warps, int* scratch) { return {warps, warps * WholeWarp::lines, scratch}; }
  MEGAMOE_DEVICE int rows() const { return kWarps >> (__ffs(warps) - 1); }
  MEGAMOE_DEVICE int row() const { return threadIdx.x / kWarpThreads >> (__ffs(warps) - 1); }
  MEGAMOE_DEVICE static int chunk() { return threadIdx.x % kChunksPerBlock; }
  MEGAMOE_DEVICE int line() const { return threadIdx.x / kChunksPerBlock & (lines - 1); }
  MEGAMOE_DEVICE float largest(float magnitude) const {
    const WarpTeam warp;
    Crew<kWarps>::sync();
    const int in_warp = warp.max(__float_as_int(magnitude));
    if (warp.lane() == 0) scratch[threadIdx.x / kWarpThreads] = in_warp;
    Crew<kWarps>::sync();
    return __int_as_float(warp.max(scratch[row() * warps + (warp.lane() & (warps - 1))]));
  }
};

// What a crew keeps in shared memory for the input queue.
struct InputState {
  uint32_t ticket;
  int scratch[kWarpThreads];
};

// Adds the slots from `begin` to `end` to their experts' counts.
template <int kThreads>
MEGAMOE_DEVICE void count_slots(const Shape& shape, const Routing& routing, int begin, int end, int* counts) {
  constexpr int kBatch = 8;  // loads in flight
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    int64_t batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = routing.id(lesser(first + i * kThreads, end - 1));
    // Unused slots go to a spare count, since a branch would cost more.
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      atomicAdd(&counts[first + i * kThreads < end && is_used(batch[i], shape) ? int(batch[i]) : shape.num_experts], 1);
  }
}

template <int kThreads>
MEGAMOE_DEVICE void place_slots(const Rank& rank, const Routing& routing, int begin, int end, const CallTables& tables) {
  constexpr int kBatch = 2;
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    int64_t batch[kBatch];
    Route routes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = lesser(first + i * kThreads, end - 1);
      batch[i] = routing.id(slot);
      routes[i] = {slot, routing.weights[slot]};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kThreads >= end || !is_used(batch[i], rank.shape)) continue;
      const int expert = batch[i];
      rank.place_route(tables.sort_offsets()[expert] + atomicAdd(&tables.sort_cursors()[expert], 1), routes[i]);
    }
  }
}

// A counting sort of the slots from `begin` to `end`. Every router counts all slots, so that none
// waits for another. The order within an expert varies from call to call, and no result depends on it.
template <int kWarps>
MEGAMOE_DEVICE void route(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing, int begin, int end,
                          const CallTables& tables) {
  using Team = Crew<kWarps>;
  const Shape& shape = rank.shape;
  int *offsets = tables.sort_offsets(), *cursors = tables.sort_cursors();
#pragma unroll 1
  for (int e = threadIdx.x; e < shape.num_experts; e += Team::kThreads) offsets[e] = cursors[e] = 0;
  Team::sync();
#pragma unroll 1
  for (int before = 0; before <= (begin > 0); ++before)
    count_slots<Team::kThreads>(shape, routing, before ? 0 : begin, before ? begin : routing.num_tokens * shape.topk,
                                before ? cursors : offsets);
  Team::sync();
  if (warp_index() == 0) {
#pragma unroll 1
    for (int e = threadIdx.x; begin > 0 && e < shape.num_experts; e += kWarpThreads) offsets[e] += cursors[e];
    exclusive_scan(WarpTeam(), offsets, shape.num_experts);
  }
  Team::sync();
#pragma unroll 1
  for (int word = threadIdx.x; begin == 0 && word < RouteTable::num_words(shape); word += Team::kThreads)
    protocol.send_route_offset(word, offsets);
  place_slots<Team::kThreads>(rank, routing, begin, end, tables);
}

MEGAMOE_DEVICE void prefetch_tokens(const TokenRows& x, int first, int count) {
  ptx::bulk_prefetch(static_cast<const std::byte*>(x.values) + size_t(first) * x.row_bytes(), count * x.row_bytes());
}

// Runs input jobs while the block's ticket, which `state` holds, is below `end`.
template <int kWarps, class Recorder, class Run>
MEGAMOE_DEVICE void run_input_jobs(const DeviceProtocol& protocol, const InputJobs& jobs, int end, InputState& state,
                                   Recorder record, Run run) {
  using Team = Crew<kWarps>;
  for (int job = Team::read(state.ticket); job < end;) {
    const uint32_t next = threadIdx.x == 0 ? protocol.draw(Queue::kInputs) : 0;
    record(job < jobs.num_routers ? Activity::kRoute : Activity::kStageInputs);
    run(job < jobs.num_routers, jobs.tokens(job));
    record(Activity::kSignal);
    job = Team::renew(state.ticket, [&] { return next; });
    // The last warp signals, since its fences take microseconds and it is the least likely to have a row to pull.
    if (threadIdx.x == Team::kThreads - 1) protocol.finish_inputs(1, jobs.count);
    __syncwarp();
  }
}

// The routing, and the tokens too if the jobs are short. This code is kept small: see kernels/fused.cuh.
template <int kWarps, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_short_inputs(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                         InputState& state, const CallTables& tables, Recorder record = {}) {
  const InputJobs& jobs = inputs.jobs;
  const int end = jobs.are_short ? jobs.count : jobs.num_routers, topk = rank.shape.topk;
  run_input_jobs<kWarps>(protocol, jobs, end, state, record, [&](bool routes, InputJobs::Tokens tokens) {
    if (routes) return route<kWarps>(rank, protocol, inputs.routing, tokens.begin * topk, tokens.end * topk, tables);
    const auto lanes = CrewLanes<kWarps>::of(jobs.warps_per_token, state.scratch);
    if (threadIdx.x == 0) prefetch_tokens(inputs.x, tokens.begin, tokens.end - tokens.begin);
#pragma unroll 1
    for (int first = tokens.begin; first < tokens.end; first += lanes.rows()) {
      const int token = first + lanes.row();
      const bool active = token < tokens.end;
      const float scale = stage_row<2, true>(AnySource::of(inputs.x, token), inputs.x.k, lanes, RowTarget::contiguous(rank.outbox_row(token)), active);
      if (active && lanes.line() == 0 && lanes.chunk() == 0) rank.own(rank.layout.outbox_scales)[token] = scale;
    }
  });
}

// The jobs that publish_short_inputs() left, with a warp on each token.
template <int kWarps, int kBatch, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_long_inputs(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                        InputState& state, Recorder record = {}) {
  run_input_jobs<kWarps>(protocol, inputs.jobs, inputs.jobs.count, state, record, [&](bool, InputJobs::Tokens tokens) {
    const bool leads = WholeWarp::leads_row();
#pragma unroll 1
    for (int token = tokens.begin + warp_index(); token < tokens.end; token += kWarps) {
      if (leads && token + kWarps < tokens.end) prefetch_tokens(inputs.x, token + kWarps, 1);
      const float scale = stage_token<kBatch>(inputs.x, token, WholeWarp(), RowTarget::contiguous(rank.outbox_row(token)));
      if (leads) rank.own(rank.layout.outbox_scales)[token] = scale;
    }
  });
}

}  // namespace megamoe
