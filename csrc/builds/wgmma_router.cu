#include "kernels/enqueue.h"
#include "kernels/router.h"
#include "kernels/router/wgmma_logits.cuh"
#include "kernels/tensor_map.h"

namespace megamoe::kernels {

using namespace router;

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 1) wgmma_logits_kernel(const __grid_constant__ MappedCall call) {
  extern __shared__ uint64_t logits_memory[];
  Block(call, ptx::shared_address(logits_memory)).run();
}

namespace {

using Narrower = WgmmaLogits<128>;
using Wider = WgmmaLogits<192>;

// The copy unit is slow at a box whose rows lie in its fourth dimension, above all at rows past the end.
TensorMap map_of_rows(const void* values, uint64_t num_rows, uint64_t hidden, uint32_t tile_rows) {
  return encode(values, {{hidden, num_rows}, {hidden}, {kStageK, tile_rows}}, 2);
}

template <class Block>
void launch_tiles(const Call& call, cudaStream_t stream) {
  const Sizes& sizes = call.sizes;
  enqueue(wgmma_logits_kernel<Block>,
          {dim3(sizes.num_tiles(Block::kShape), call.num_parts), Block::kThreads, Block::kSharedBytes}, Start::kEarly,
          stream,
          MappedCall{call, map_of_rows(call.x, sizes.num_tokens, sizes.hidden, Block::kShape.tokens),
                     map_of_rows(call.gate, sizes.num_experts, sizes.hidden, Block::kShape.experts)});
}

}  // namespace

void preload_wgmma_logits() {
  preload(wgmma_logits_kernel<Narrower>, Narrower::kSharedBytes);
  preload(wgmma_logits_kernel<Wider>, Wider::kSharedBytes);
}

bool launch_wgmma_logits(const Call& call, cudaStream_t stream) {
  const Sizes& sizes = call.sizes;
  if (sizes.gate_is_fp32 || sizes.num_experts % 2) return false;
  if (sizes.num_tokens <= kWide.tokens || sizes.tile() == kNarrow) return false;
  const auto padded = [&](TileShape tile) { return round_up(sizes.num_experts, tile.experts); };
  (padded(Wider::kShape) <= padded(Narrower::kShape) ? launch_tiles<Wider> : launch_tiles<Narrower>)(call, stream);
  return true;
}

}  // namespace megamoe::kernels
