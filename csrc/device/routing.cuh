// Sorts this rank's slots by expert.
#pragma once

#include "core/calls.h"
#include "device/thread_group.cuh"

namespace megamoe {

// Adds the slots from `begin` to `end` to their experts' counts, with kBatch loads in flight.
template <int kThreads, int kBatch>
MEGAMOE_DEVICE void count_slots(const Shape& shape, const Routing& routing, int begin, int end, int* counts) {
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
MEGAMOE_DEVICE void place_slots(const Rank& rank, const Routing& routing, int begin, int end,
                                const CallTables& tables) {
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
template <int kWarps, int kIdsInFlight>
MEGAMOE_DEVICE void route(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing, int begin, int end,
                          const CallTables& tables) {
  using Team = ThreadGroup<kWarps>;
  const Shape& shape = rank.shape;
  int *offsets = tables.sort_offsets(), *cursors = tables.sort_cursors();
#pragma unroll 1
  for (int e = threadIdx.x; e < shape.num_experts; e += Team::kThreads) offsets[e] = cursors[e] = 0;
  Team::sync();
#pragma unroll 1
  for (int before = 0; before <= (begin > 0); ++before)
    count_slots<Team::kThreads, kIdsInFlight>(shape, routing, before ? 0 : begin,
                                              before ? begin : routing.num_tokens * shape.topk,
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

}  // namespace megamoe
