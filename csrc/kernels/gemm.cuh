// The grouped GEMM alone, on the fused kernel's loader and main loop.
#pragma once

#include "epilogue/store.cuh"
#include "gemm/loader.cuh"
#include "gemm/math.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

using namespace gemm;

// Nothing here waits on another block, so only a bug can use this up.
constexpr uint64_t kTimeoutNs = 10'000'000'000;

// Blocks take the items in turn.
struct ItemSource {
  const GemmCall& call;
  TileTable table;
  Pairing pairing;
  GemmOrder order = GemmOrder::of(table, call.weights.row_blocks(), kMaxBandTiles, gridDim.x, pairing);
  uint32_t index = blockIdx.x;

  MEGAMOE_DEVICE void draw() { index += gridDim.x; }

  template <class Build>
  MEGAMOE_DEVICE void post_next(Loader<Build>& loader) const {
    const uint32_t per_tile = order.items_per_tile;
    const GemmItem item =
        index < table.num_tiles() * per_tile ? order.item(table, index / per_tile, index % per_tile) : end_of_items();
    loader.post(Layer{}, item, table, call.weights, item.tile.first_row, kUsualMemoryShare);
  }

  MEGAMOE_DEVICE Operands operands(const Task&) const {
    return {.weights = call.weights, .map = call.map, .tokens = call.tokens, .bias_factors = call.bias_factors};
  }

  template <class Meanwhile>
  MEGAMOE_DEVICE void await_tokens(const Task&, Meanwhile) const {}
};

template <class Build>
__global__ void __launch_bounds__(kBlockThreads, 1) grouped_gemm_kernel(const __grid_constant__ GemmCall call) {
  extern __shared__ PipelineStorage gemm_shared[];
  const Grouping& grouping = call.grouping;
  const TileTable table{reinterpret_cast<int*>(gemm_shared + 1), grouping.num_experts};
  const Pipeline pipeline(*gemm_shared, table.words + TileTable::num_words(table.num_experts),
                          Build::MainLoop::shared_bytes());
  const int helper = warp_index() - kMathWarps;

  if (helper == 0) grouping.tile(WarpTeam(), table, Build::tile_limit());
  pipeline.init(kTimeoutNs);
  __syncthreads();

  if (helper < 0) {
    Build::MainLoop::take_math_registers();
    run_tasks<Build>(pipeline, ItemSource{call, table, Build::pairing()}, NoRecorder(),
                     [&](const Task& task, const OutputSlab& slab) {
                       Bf16* first = call.out + size_t(task.first_row) * call.weights.num_rows;
                       epilogue::store_rows(slab, call.weights,
                                            [&](int token) { return first + token * call.weights.num_rows; });
                     });
  } else {
    Build::MainLoop::take_helper_registers();
    if (helper == 0 && WarpTeam().lane() == 0) {
      pipeline.post_code_prefetch(Task::code_prefetch<Build>(Layer{}));
      ItemSource source{call, table, Build::pairing()};
      Loader<Build>(pipeline).run(source);
    }
    if (helper == 1 && WarpTeam().lane() == 0) report_tasks(pipeline, [](const Task&) {});
  }
}

template <class Build>
GemmKernel gemm_kernel() {
  return {grouped_gemm_kernel<Build>, Build::kFeatures, kBlockThreads};
}

}  // namespace megamoe::kernels
