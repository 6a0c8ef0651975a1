// Stages this rank's tokens where peers can pull them.
#pragma once

#include "device/staging.cuh"
#include "device/thread_group.cuh"
#include "ptx/copy.cuh"

namespace megamoe {

// Splits a thread group between rows. A lone warp on a long row would take several microseconds.
template <int kWarps>
struct ThreadGroupLanes {
  int warps;  // on each row: a power of two
  int lines;
  int* scratch;  // shared, a word for each warp

  MEGAMOE_DEVICE static ThreadGroupLanes of(int warps, int* scratch) {
    return {warps, warps * WholeWarp::lines, scratch};
  }
  MEGAMOE_DEVICE int rows() const { return kWarps >> (__ffs(warps) - 1); }
  MEGAMOE_DEVICE int row() const { return threadIdx.x / kWarpThreads >> (__ffs(warps) - 1); }
  MEGAMOE_DEVICE static int chunk() { return threadIdx.x % kChunksPerBlock; }
  MEGAMOE_DEVICE int line() const { return threadIdx.x / kChunksPerBlock & (lines - 1); }
  MEGAMOE_DEVICE float largest(float magnitude) const {
    const WarpTeam warp;
    ThreadGroup<kWarps>::sync();
    const int in_warp = warp.max(__float_as_int(magnitude));
    if (warp.lane() == 0) scratch[threadIdx.x / kWarpThreads] = in_warp;
    ThreadGroup<kWarps>::sync();
    return __int_as_float(warp.max(scratch[row() * warps + (warp.lane() & (warps - 1))]));
  }
};

MEGAMOE_DEVICE void prefetch_tokens(const TokenRows& x, int first, int count) {
  ptx::bulk_prefetch(static_cast<const std::byte*>(x.values) + size_t(first) * x.row_bytes(), count * x.row_bytes());
}

// stage_row() for rows that fit a thread group's registers, in little code. Each turn's loads travel during the turn
// before.
template <int kWarps>
MEGAMOE_DEVICE void fill_outbox(const Rank& rank, const TokenRows& x, InputJobs::Tokens tokens,
                                ThreadGroupLanes<kWarps> lanes) {
  constexpr int kPieces = InputJobs::kValuesPerWarp / kWarpThreads / kPieceValues, kTurnsPrefetched = 4;
  const AnyRows rows{x};
  const int k_blocks = k_blocks_in(x.k), turn = lanes.rows();
  AnyRows::Raw next[kPieces] = {};
#pragma unroll 1
  for (int first = tokens.begin - turn; first < tokens.end; first += turn) {
    const bool is_before = first < tokens.begin;
    const int far = first + kTurnsPrefetched * turn, near = is_before ? tokens.begin : far;
    if (threadIdx.x == 0 && near < tokens.end) prefetch_tokens(x, near, lesser(far + turn, tokens.end) - near);

    const int token = first + lanes.row();
    AnyRows::Raw raw[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int line = lanes.line() + i * lanes.lines;
      raw[i] = next[i];
      // A lane past the row's end keeps its zeros. One past the last token goes on with the token before.
      if (token + turn < tokens.end && line < lines_with_piece(x.k, lanes.chunk()))
        next[i] = rows.load(token + turn, line * kChunksPerBlock + lanes.chunk());
    }
    if (is_before) continue;

    Piece pieces[kPieces];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) largest = fmaxf(largest, largest_magnitude(pieces[i] = rows.decode(raw[i])));
    const auto scale = Fp8Scale::covering(lanes.largest(largest));
    auto to = RowTarget::contiguous(rank.outbox_row<Fp8Tokens>(token))
                  .cursor(lanes.line(), permuted_chunk(lanes.chunk()), lanes.lines);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      rescale(pieces[i], scale);
      to.put(permute_k(pieces[i]), token < tokens.end && lanes.line() + i * lanes.lines < k_blocks);
    }
    if (token < tokens.end && lanes.line() == 0 && lanes.chunk() == 0)
      rank.own(rank.layout.outbox_scales)[token] = scale.value();
  }
}

// For longer rows: a warp takes each, and reads it twice.
template <int kWarps>
MEGAMOE_DEVICE void fill_outbox_with_long_rows(const Rank& rank, const TokenRows& x, InputJobs::Tokens tokens) {
#pragma unroll 1
  for (int token = tokens.begin + warp_index(); token < tokens.end; token += kWarps) {
    if (WholeWarp::leads_row() && token + kWarps < tokens.end) prefetch_tokens(x, token + kWarps, 1);
    const float scale = stage_token<4>(x, token, WholeWarp(), RowTarget::contiguous(rank.outbox_row<Fp8Tokens>(token)));
    if (WholeWarp::leads_row()) rank.own(rank.layout.outbox_scales)[token] = scale;
  }
}

// For a token type with no scales, whose rows lie end to end in the outbox as they do in x.
template <class Tokens, int kWarps>
MEGAMOE_DEVICE void copy_to_outbox(const Rank& rank, const TokenRows& x, InputJobs::Tokens tokens) {
  constexpr int kBatch = 8, kThreads = ThreadGroup<kWarps>::kThreads;
  const int row_chunks = lines_in<Tokens>(x.k) * kChunksPerBlock;
  const uint4* from = static_cast<const uint4*>(x.values) + size_t(tokens.begin) * row_chunks + threadIdx.x;
  uint4* to = reinterpret_cast<uint4*>(rank.outbox_row<Tokens>(tokens.begin)) + threadIdx.x;
#pragma unroll 1
  for (int64_t left = int64_t(tokens.end - tokens.begin) * row_chunks; left > 0; left -= kBatch * kThreads) {
    const int own = lesser<int64_t>(left, kBatch * kThreads) - threadIdx.x;
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, from += kThreads)
      if (i * kThreads < own) chunks[i] = __ldcg(from);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, to += kThreads) ptx::store_global_if(i * kThreads < own, to, chunks[i]);
  }
}

}  // namespace megamoe
