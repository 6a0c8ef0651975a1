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

// A whole crew on one row, for stage_row(). A lone warp would take several microseconds.
template <int kWarps>
struct CrewLanes {
  static constexpr int lines = Crew<kWarps>::kThreads / kChunksPerBlock;
  int* scratch;  // shared, a word for each warp

  MEGAMOE_DEVICE static int chunk() { return threadIdx.x % kChunksPerBlock; }
  MEGAMOE_DEVICE static int line() { return threadIdx.x / kChunksPerBlock; }
  MEGAMOE_DEVICE float largest(float magnitude) const {
    const WarpTeam warp;
    Crew<kWarps>::sync();
    scratch[threadIdx.x / kWarpThreads] = warp.max(__float_as_int(magnitude));
    Crew<kWarps>::sync();
    return __int_as_float(warp.max(scratch[warp.lane() % kWarps]));
  }
};

// What a crew keeps in shared memory for the input queue.
struct InputState {
  uint32_t ticket;
  int scratch[kWarpThreads];
};

// Calls visit(slot, expert, weight) for each used slot from `begin` to `end`, with kBatch loads in flight.
template <int kThreads, int kBatch, bool kWithWeights, class Visit>
MEGAMOE_DEVICE void for_each_used_slot(const Shape& shape, const Routing& routing, int begin, int end, Visit visit) {
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    int64_t ids[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = lesser(first + i * kThreads, end - 1);
      ids[i] = routing.id(slot);
      weights[i] = kWithWeights ? routing.weights[slot] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i * kThreads < end && is_used(ids[i], shape)) visit(first + i * kThreads, int(ids[i]), weights[i]);
  }
}

// A counting sort of the slots from `begin` to `end`. Every router counts all slots, so that none
// waits for another. The order within an expert varies from call to call, and no result depends on it.
template <int kWarps, int kBatch>
MEGAMOE_DEVICE void route(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing, int begin, int end,
                          const CallTables& tables) {
  using Team = Crew<kWarps>;
  const Shape& shape = rank.shape;
  int *offsets = tables.sort_offsets(), *cursors = tables.sort_cursors();
#pragma unroll 1
  for (int e = threadIdx.x; e < shape.num_experts; e += Team::kThreads) offsets[e] = cursors[e] = 0;
  Team::sync();
  for_each_used_slot<Team::kThreads, kBatch, false>(shape, routing, 0, routing.num_tokens * shape.topk, [&](int slot, int expert, float) {
    atomicAdd(slot < begin ? &cursors[expert] : &offsets[expert], 1);
  });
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
  Route* routes = rank.own(rank.layout.routes);
  for_each_used_slot<Team::kThreads, lesser(kBatch, 12), true>(shape, routing, begin, end, [&](int slot, int expert, float weight) {
    routes[offsets[expert] + atomicAdd(&cursors[expert], 1)] = {slot, weight};
  });
}

template <int kBatch, class Lanes>
MEGAMOE_DEVICE void fill_outbox(const Rank& rank, const TokenRows& x, int first, int end, int stride, Lanes lanes) {
  const bool leads = lanes.line() == 0 && lanes.chunk() == 0;
#pragma unroll 1
  for (int token = first; token < end; token += stride) {
    if (leads && token + stride < end)
      ptx::bulk_prefetch(static_cast<const std::byte*>(x.values) + size_t(token + stride) * x.row_bytes(), x.row_bytes());
    const float scale = stage_token<kBatch>(x, token, lanes, StoreContiguous{rank.outbox_row(rank.index, token)});
    if (leads) rank.own(rank.layout.outbox_scales)[token] = scale;
  }
}

// Runs input jobs until none is left; `state` holds the block's first ticket. Small jobs have short
// code of their own, because fetching cold instructions takes them longer than the work does.
template <int kWarps, int kBatch, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_inputs(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                   InputState& state, const CallTables& tables, Recorder record = {}) {
  using Team = Crew<kWarps>;
  constexpr int kFewSlotsPerThread = 3;
  const InputJobs& jobs = inputs.jobs;
  const int topk = rank.shape.topk;
  for (int job = Team::read(state.ticket); job < jobs.count;) {
    const auto [begin, end] = jobs.tokens(job);
    record(job < jobs.num_routers ? Activity::kRoute : Activity::kStageInputs);
    if (job >= jobs.num_routers && jobs.tokens_per_job <= 4) {
      fill_outbox<16 / kWarps>(rank, inputs.x, begin, end, 1, CrewLanes<kWarps>{state.scratch});
    } else if (job >= jobs.num_routers) {
      fill_outbox<kBatch>(rank, inputs.x, begin + warp_index(), end, kWarps, WholeWarp());
    } else if (jobs.num_tokens * topk <= kFewSlotsPerThread * Team::kThreads) {
      route<kWarps, kFewSlotsPerThread>(rank, protocol, inputs.routing, 0, end * topk, tables);
    } else {
      route<kWarps, 3 * kBatch>(rank, protocol, inputs.routing, begin * topk, end * topk, tables);
    }
    record(Activity::kSignal);
    job = Team::renew(state.ticket, [&] {
      const uint32_t next = protocol.draw(Queue::kInputs);
      protocol.finish_inputs(1, jobs.count);
      return next;
    });
  }
}

}  // namespace megamoe
