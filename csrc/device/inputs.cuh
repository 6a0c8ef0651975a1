// The sender's half of a dispatch: sort this rank's slots by expert, and stage its tokens where
// peers can pull them.
#pragma once

#include "device/recorder.cuh"
#include "device/staging.cuh"
#include "ptx/barrier.cuh"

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

// Calls visit(slot, expert, weight) for each used slot.
template <int kThreads, bool kWithWeights, class Visit>
MEGAMOE_DEVICE void for_each_used_slot(const Shape& shape, const Routing& routing, Visit visit) {
  constexpr int kBatch = 12;  // loads in flight
  const int num_slots = routing.num_tokens * shape.topk;
  for (int first = threadIdx.x; first < num_slots; first += kBatch * kThreads) {
    int64_t ids[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i * kThreads;
      ids[i] = slot < num_slots ? routing.id(slot) : -1;
      weights[i] = kWithWeights && slot < num_slots ? routing.weights[slot] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (is_used(ids[i], shape)) visit(first + i * kThreads, int(ids[i]), weights[i]);
  }
}

// A counting sort. The order within an expert varies from call to call, and no result depends on it.
template <int kWarps>
MEGAMOE_DEVICE void route(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing, int* offsets) {
  using Team = Crew<kWarps>;
  const Shape& shape = rank.shape;
  for (int e = threadIdx.x; e < shape.num_experts; e += Team::kThreads) offsets[e] = 0;
  Team::sync();
  for_each_used_slot<Team::kThreads, false>(shape, routing, [&](int, int expert, float) { atomicAdd(&offsets[expert], 1); });
  Team::sync();
  if (warp_index() == 0) exclusive_scan(WarpTeam(), offsets, shape.num_experts);
  Team::sync();
  for (int word = threadIdx.x; word < RouteTable::num_words(shape); word += Team::kThreads)
    protocol.send_route_offset(word, offsets);
  Team::sync();
  Route* routes = rank.own(rank.layout.routes);
  for_each_used_slot<Team::kThreads, true>(shape, routing, [&](int slot, int expert, float weight) {
    routes[atomicAdd(&offsets[expert], 1)] = {slot, weight};
  });
}

// Runs input jobs until none is left. `ticket` is in shared memory and holds the block's first.
template <int kWarps, int kBatch, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_inputs(const Rank& rank, const DeviceProtocol& protocol, const TokenRows& x,
                                   const Routing& routing, uint32_t& ticket, int* sort_offsets, Recorder record = {}) {
  const auto jobs = InputJobs::of(routing.num_tokens, rank.num_workers);
  for (int job = Crew<kWarps>::read(ticket); job < jobs.count;) {
    record(job == 0 ? Activity::kRoute : Activity::kStageInputs);
    if (job == 0) {
      route<kWarps>(rank, protocol, routing, sort_offsets);
    } else {
      const int end = lesser(jobs.first_token(job + 1), routing.num_tokens);
      for (int token = jobs.first_token(job) + warp_index(); token < end; token += kWarps) {
        const float scale = stage_token<kBatch>(x, token, StoreContiguous{rank.outbox_row(rank.index, token)});
        if (WarpTeam().lane() == 0) rank.own(rank.layout.outbox_scales)[token] = scale;
      }
    }
    record(Activity::kSignal);
    job = Crew<kWarps>::renew(ticket, [&] {
      const uint32_t next = protocol.draw(Queue::kInputs);
      protocol.finish_inputs(1, jobs.count);
      return next;
    });
  }
}

}  // namespace megamoe
