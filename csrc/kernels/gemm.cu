// The grouped GEMM alone, on the fused kernel's loader and main loop.
#include "kernels/launch.h"
#include "sm90/loader.cuh"
#include "sm90/math.cuh"

namespace megamoe::kernels {

using namespace sm90;

// Nothing here waits on another block, so only a bug can use this up.
constexpr uint64_t kTimeoutNs = 10'000'000'000;

// Blocks take the items in turn.
template <bool kWithBiases>
struct ItemSource {
  static constexpr bool kBiases = kWithBiases;
  const GemmCall& call;
  TileTable table;
  GemmOrder order = GemmOrder::of(table, call.weights.row_blocks(), kMaxBandTiles, gridDim.x);
  uint32_t index = blockIdx.x;

  MEGAMOE_DEVICE void draw() { index += gridDim.x; }

  MEGAMOE_DEVICE void post_next(Loader& loader) const {
    const uint32_t per_tile = order.items_per_tile;
    if (index >= table.num_tiles() * per_tile) return loader.finish();
    const GemmItem item = order.item(table, index / per_tile, index % per_tile);
    loader.post(Layer{}, item, item.tile.first_row, call.weights.k_blocks(), kUsualMemoryShare);
  }

  MEGAMOE_DEVICE Operands operands(Layer) const { return {call.weights, call.tokens, nullptr, call.bias_factors}; }

  template <class Meanwhile>
  MEGAMOE_DEVICE void await_tokens(const Task&, Meanwhile) const {}
};

template <bool kBiases>
__global__ void __launch_bounds__(kBlockThreads, 1) grouped_gemm_kernel(const __grid_constant__ GemmCall call) {
  extern __shared__ PipelineStorage gemm_shared[];
  const Grouping& grouping = call.grouping;
  const TileTable table{reinterpret_cast<int*>(gemm_shared + 1), grouping.num_experts};
  const Pipeline pipeline(*gemm_shared, table.words + TileTable::num_words(table.num_experts));
  const int helper = warp_index() - kMathWarps;

  if (helper == 0) grouping.tile(WarpTeam(), table);
  pipeline.init(kTimeoutNs);
  __syncthreads();

  if (helper < 0) {
    ptx::grow_registers<kMathRegisters>();
    run_tasks(pipeline, ItemSource<kBiases>{call, table}, NoRecorder(), [&](const Task& task, const OutputSlab& slab) {
      Bf16* first = call.out + size_t(task.first_row) * call.weights.num_rows;
      slab.store(call.weights, [&](int token) { return first + token * call.weights.num_rows; });
    });
  } else {
    ptx::shrink_registers<kHelperRegisters>();
    if (helper == 0 && WarpTeam().lane() == 0) {
      pipeline.post_rehearsal(Task::rehearsal(Layer{}));
      ItemSource<kBiases> source{call, table};
      Loader(pipeline).run(source);
    }
    if (helper == 1 && WarpTeam().lane() == 0) report_tasks(pipeline, [](const Task&) {});
  }
}

void preload_gemm() {
  preload(grouped_gemm_kernel<false>, kSharedBytes);
  preload(grouped_gemm_kernel<true>, kSharedBytes);
}

void launch(const GemmCall& call, cudaStream_t stream) {
  const auto kernel = call.weights.bias.values ? grouped_gemm_kernel<true> : grouped_gemm_kernel<false>;
  kernel<<<call.num_workers, kBlockThreads, kSharedBytes, stream>>>(call);
}

}  // namespace megamoe::kernels
