// Kernels that wait for nothing: packing weights, mapping ids, staging tokens, and the unfused activation.
#include "device/block_team.cuh"
#include "device/transfer.cuh"
#include "formats/table.h"
#include "kernels/each_row.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

__global__ void __launch_bounds__(kRowThreads) pack_weights_kernel(const __grid_constant__ PackCall call) {
  for_each_row(call.num_row_pairs(), [&](int64_t pair) { pack_row_pair(WarpTeam(), call, pair); });
}

__global__ void __launch_bounds__(kRowThreads) map_experts_kernel(const __grid_constant__ MapCall call) {
  static_assert(kMaxTopk <= kWarpThreads);
  for_each_row(call.ids.logical.num_tokens, [&](int token) {
    if (WarpTeam().lane() < call.ids.topk) call.map(token * call.ids.topk + WarpTeam().lane());
  });
}

// A thread for each slot. Its id is on its way while the block reads the placement.
__global__ void __launch_bounds__(BlockTeam::kSize) place_experts_kernel(const __grid_constant__ PlaceCall call) {
  __shared__ ReplicaLists replicas;
  const IdMapping& ids = call.ids;
  const int slot = blockIdx.x * BlockTeam::kSize + threadIdx.x;
  const int64_t id = slot < ids.num_slots() ? ids.logical.id(slot) : -1;
  replicas.build(BlockTeam(), call.placement);
  if (slot == 0) *call.digest = replicas.digest();
  if (slot < ids.num_slots()) ids.physical[slot] = replicas.pick(call.placement, id, ids.turn(slot));
}

template <class Tokens>
__global__ void __launch_bounds__(kRowThreads) stage_tokens_kernel(const __grid_constant__ StageCall call) {
  for_each_row(call.num_rows, [&](int row) {
    const float scale = stage_as<Tokens>(call.x, row, RowTarget::staged(call.out, row));
    if constexpr (Tokens::kHasScales) call.out.scales[row] = scale;
  });
}

template <class Source>
MEGAMOE_DEVICE void stage_rounded(const Source& source, int k, const StagedRows& out, int row) {
  constexpr int kPiecesPerLine = kChunksPerBlock / 2;
#pragma unroll 4
  for (int piece = WarpTeam().lane(); piece < k / kPieceValues; piece += kWarpThreads) {
    const auto raw = source.from(piece).load(0);
    const auto rounded = Bf16Piece::of(activate(source.function, raw.gate, raw.up, raw.routing_weight));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      *reinterpret_cast<uint4*>(out.chunk(piece / kPiecesPerLine, row, piece % kPiecesPerLine * 2 + i)) =
          rounded.halves[i];
  }
}

template <class Tokens>
__global__ void __launch_bounds__(kRowThreads) swiglu_kernel(const __grid_constant__ SwigluCall call) {
  // Padding rows are converted like any other, which saves a search for each row's expert.
  const int num_rows = call.grouping.padded_rows(WarpTeam());
  with_activation(call.activation, [&](auto function) {
    for_each_row(num_rows, [&](int row) {
      const Bf16* gate = call.gates(row);
      const GatedSource<decltype(function)> source{{gate}, {gate + call.up_at()}, call.routing_weights[row], function};
      if constexpr (Tokens::kHasScales) {
        call.out.scales[row] = stage_row<6>(source, call.intermediate, WholeWarp(), RowTarget::staged(call.out, row));
      } else {
        stage_rounded(source, call.intermediate, call.out, row);
      }
    });
  });
}

void preload_rows() {
  preload(pack_weights_kernel);
  preload(map_experts_kernel);
  preload(place_experts_kernel);
  for_each_token_type([]<class Tokens>(Tokens) {
    preload(stage_tokens_kernel<Tokens>);
    preload(swiglu_kernel<Tokens>);
  });
}

void launch(const PackCall& call, cudaStream_t stream) {
  pack_weights_kernel<<<grid_for(call.num_row_pairs()), kRowThreads, 0, stream>>>(call);
}

void launch(const MapCall& call, cudaStream_t stream) {
  map_experts_kernel<<<grid_for(call.ids.logical.num_tokens), kRowThreads, 0, stream>>>(call);
}

void launch(const PlaceCall& call, cudaStream_t stream) {
  place_experts_kernel<<<call.ids.num_slots() / BlockTeam::kSize + 1, BlockTeam::kSize, 0, stream>>>(call);
}

void launch(const StageCall& call, cudaStream_t stream) {
  const auto kernel = with_tokens(call.tokens, []<class Tokens>(Tokens) { return stage_tokens_kernel<Tokens>; });
  kernel<<<grid_for(call.num_rows), kRowThreads, 0, stream>>>(call);
}

void launch(const SwigluCall& call, cudaStream_t stream) {
  const auto kernel = with_tokens(call.tokens, []<class Tokens>(Tokens) { return swiglu_kernel<Tokens>; });
  kernel<<<grid_for(call.grouping.max_rows), kRowThreads, 0, stream>>>(call);
}

}  // namespace megamoe::kernels
