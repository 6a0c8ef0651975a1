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

// Adds the slots from `begin` to `end` to their experts' counts, and unused ones to a spare count after those.
template <int kThreads, class Id>
MEGAMOE_DEVICE void count_slots(const Shape& shape, const Id* ids, int begin, int end, int* counts) {
  constexpr int kBatch = 12;  // loads in flight
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    Id batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = first + i * kThreads < end ? ids[first + i * kThreads] : -1;
#pragma unroll
    for (Id id : batch) atomicAdd(&counts[is_used(id, shape) ? int(id) : shape.num_experts], 1);
  }
}

template <int kThreads, class Id>
MEGAMOE_DEVICE void place_slots(const Rank& rank, const Id* ids, const float* weights, int begin, int end,
                                const CallTables& tables) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kBatch * kThreads) {
    Id batch[kBatch];
    Route routes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * kThreads;
      batch[i] = slot < end ? ids[slot] : -1;
      routes[i] = {slot, slot < end ? weights[slot] : 0};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (is_used(batch[i], rank.shape))
        rank.own(rank.layout.routes)[tables.sort_offsets()[batch[i]] + atomicAdd(&tables.sort_cursors()[batch[i]], 1)] =
            routes[i];
  }
}

// A counting sort of the slots from `begin` to `end`. Every router counts all slots, so that none
// waits for another. The order within an expert varies from call to call, and no result depends on it.
template <int kWarps, class Id>
MEGAMOE_DEVICE void route(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing, int begin, int end,
                          const CallTables& tables) {
  using Team = Crew<kWarps>;
  const Shape& shape = rank.shape;
  const auto* ids = static_cast<const Id*>(routing.ids);
  int *offsets = tables.sort_offsets(), *cursors = tables.sort_cursors();
#pragma unroll 1
  for (int e = threadIdx.x; e < shape.num_experts; e += Team::kThreads) offsets[e] = cursors[e] = 0;
  Team::sync();
#pragma unroll 1
  for (int before = 0; before <= (begin > 0); ++before)
    count_slots<Team::kThreads>(shape, ids, before ? 0 : begin, before ? begin : routing.num_tokens * shape.topk,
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
  place_slots<Team::kThreads>(rank, ids, routing.weights, begin, end, tables);
}

template <int kBatch, class Lanes>
MEGAMOE_DEVICE void fill_outbox(const Rank& rank, const TokenRows& x, int first, int end, int stride, Lanes lanes) {
  const bool leads = lanes.line() == 0 && lanes.chunk() == 0;
#pragma unroll 1
  for (int token = first; token < end; token += stride) {
    if (leads && token + stride < end)
      ptx::bulk_prefetch(static_cast<const std::byte*>(x.values) + size_t(token + stride) * x.row_bytes(),
                         x.row_bytes());
    const float scale = stage_token<kBatch>(x, token, lanes, StoreContiguous{rank.outbox_row(token)});
    if (leads) rank.own(rank.layout.outbox_scales)[token] = scale;
  }
}

// Runs input jobs until none is left; `state` holds the block's first ticket.
template <int kWarps, int kBatch, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_inputs(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                   InputState& state, const CallTables& tables, Recorder record = {}) {
  using Team = Crew<kWarps>;
  const InputJobs& jobs = inputs.jobs;
  const int topk = rank.shape.topk;
  for (int job = Team::read(state.ticket); job < jobs.count;) {
    const auto [begin, end] = jobs.tokens(job);
    const uint32_t next = threadIdx.x == 0 ? protocol.draw(Queue::kInputs) : 0;
    record(job < jobs.num_routers ? Activity::kRoute : Activity::kStageInputs);
    if (job >= jobs.num_routers && jobs.tokens_per_job <= 4) {
      fill_outbox<16 / kWarps>(rank, inputs.x, begin, end, 1, CrewLanes<kWarps>{state.scratch});
    } else if (job >= jobs.num_routers) {
      fill_outbox<kBatch>(rank, inputs.x, begin + warp_index(), end, kWarps, WholeWarp());
    } else if (inputs.routing.ids_are_64_bit) {
      route<kWarps, int64_t>(rank, protocol, inputs.routing, begin * topk, end * topk, tables);
    } else {
      route<kWarps, int32_t>(rank, protocol, inputs.routing, begin * topk, end * topk, tables);
    }
    record(Activity::kSignal);
    job = Team::renew(state.ticket, [&] { return next; });
    // The last warp signals, since its fences take microseconds and it is the least likely to have a row to pull.
    if (threadIdx.x == Team::kThreads - 1) protocol.finish_inputs(1, jobs.count);
    __syncwarp();
  }
}

}  // namespace megamoe
