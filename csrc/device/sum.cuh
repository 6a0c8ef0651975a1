// The last step of a combine: add up each token's result slots.
#pragma once

#include "core/calls.h"
#include "device/recorder.cuh"
#include "ptx/convert.cuh"
#include "ptx/copy.cuh"

namespace megamoe {

constexpr int kChunkValues = kChunkBytes / sizeof(Bf16);

// One lane's values of a token's sum.
struct ChunkSum {
  float2 pairs[4] = {};

  MEGAMOE_DEVICE void add(uint4 chunk, float gate = 1) {
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::from_bf16_pair(words[i]);
      pairs[i] = {add_result(pairs[i].x, pair.x, gate), add_result(pairs[i].y, pair.y, gate)};
    }
  }
  MEGAMOE_DEVICE uint4 rounded(bool is_healthy) const {
    auto word = [&](int i) { return is_healthy ? ptx::to_bf16_pair(pairs[i].x, pairs[i].y) : kBf16Nan * 0x10001u; };
    return {word(0), word(1), word(2), word(3)};
  }
};

// Waits for every rank's results, then sums in slot order, and adds any shared rows.
// A failed call leaves NaN.
// Nothing waits for a sum, so a fixed share for each warp is safe even when blocks start late.
template <int kChunks, class Recorder = NoRecorder>
MEGAMOE_DEVICE void sum_results(const Rank& rank, const DeviceProtocol& protocol, const Routing& routing,
                                SharedRows shared_rows, Bf16* y, int warp, int num_warps, Recorder record = {}) {
  constexpr int kSlotBatch = 8;
  const Shape& shape = rank.shape;
  const int lane = WarpTeam().lane(), row_chunks = shape.hidden / kChunkValues;
  const uint32_t segments = ceil_div(row_chunks, kChunks * kWarpThreads), num_units = routing.num_tokens * segments;
  auto id_for = [&](uint32_t unit) {
    return unit < num_units && lane < shape.topk ? routing.id(unit / segments * shape.topk + lane) : -1;
  };

  // Or reading the older results would push the newest out of L2 before their turn.
  const uint64_t policy = ptx::evict_first_policy();
  int64_t id = -1;
  bool complete = false;

  // The first pass loads and stores nothing. It fetches this code while the last results are still on their way.
#pragma unroll 1
  for (int pass = 0, unit = 0; pass == 0 || unit < num_units; unit = pass++ == 0 ? warp : unit + num_warps) {
    const uint32_t used = __ballot_sync(kWholeWarp, is_used(id, shape));
    id = id_for(pass == 0 ? warp : unit + num_warps);
    const int token = unit / segments, first_chunk = unit % segments * kChunks * kWarpThreads + lane;
    const auto* slots = reinterpret_cast<const uint4*>(rank.result_row(Home::of(rank.index, token * shape.topk)));
    auto in_row = [&](int c) { return pass > 0 && first_chunk + c * kWarpThreads < row_chunks; };

    ChunkSum sums[kChunks];
    uint4 shared[kChunks] = {};
    const float gate = pass > 0 ? shared_rows.gate(token) : 1;
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      if (shared_rows.rows && in_row(c))
        shared[c] = ptx::load_global(reinterpret_cast<const uint4*>(shared_rows.rows + size_t(token) * shape.hidden) +
                                         first_chunk + c * kWarpThreads,
                                     policy);
#pragma unroll 1
    for (int first = 0; first < shape.topk; first += kSlotBatch) {
      uint4 loaded[kSlotBatch][kChunks] = {};
#pragma unroll
      for (int s = 0; s < kSlotBatch; ++s)
#pragma unroll
        for (int c = 0; c < kChunks; ++c)
          if (used >> (first + s) & 1 && in_row(c))
            loaded[s][c] = ptx::load_global(slots + (first + s) * row_chunks + first_chunk + c * kWarpThreads, policy);
#pragma unroll
      for (int s = 0; s < kSlotBatch; ++s)
#pragma unroll
        for (int c = 0; c < kChunks; ++c) sums[c].add(loaded[s][c]);
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      if (shared_rows.rows) sums[c].add(shared[c], gate);

    auto* out = reinterpret_cast<uint4*>(y + size_t(token) * shape.hidden) + first_chunk;
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      if (in_row(c)) out[c * kWarpThreads] = sums[c].rounded(complete);
    // Warp 0 waits even with nothing to sum: the call must outlast every peer's use of its memory.
    if (pass == 0 && (warp < num_units || warp == 0)) {
      record(Activity::kAwaitPeers);
      complete = protocol.await_peers_done(WarpTeam());
      record(Activity::kSum);
    }
  }
}

}  // namespace megamoe
