// The router: the gate GEMM, and then a block for each token. As two kernels it needs no counter, and so no memory
// that outlives a call. The second is launched while the first runs.
#include "kernels/enqueue.h"
#include "kernels/router.h"
#include "kernels/router/logits.cuh"
#include "ptx/dependent_launch.cuh"
#include "router/selection.h"

namespace megamoe::kernels {

using namespace router;

constexpr int kLeastSelectThreads = 128, kMostSelectThreads = 512, kResidentThreads = 256 * 1024;
constexpr uint32_t kLeastSharedBytesOfAGpu = 99 * 1024;

extern __shared__ uint4 router_memory[];

template <class Block>
__global__ void __launch_bounds__(Block::kThreads) logits_kernel(const __grid_constant__ Call call) {
  static_assert(Block::kSharedBytes <= kLeastSharedBytesOfAGpu);
  ptx::await_last_kernel();
  ptx::let_next_kernel_start();
  Block(call, __cvta_generic_to_shared(router_memory)).run();
}

struct BlockCrew {
  template <class Run>
  MEGAMOE_DEVICE void for_each(int count, Run run) const {
    MEGAMOE_ROLLED
    for (int index = threadIdx.x; index < count; index += blockDim.x) run(index);
  }
  MEGAMOE_DEVICE void sync() const { __syncthreads(); }
  MEGAMOE_DEVICE int increment(int* counter) const { return atomicAdd(counter, 1); }
};

__global__ void __launch_bounds__(kMostSelectThreads) select_kernel(const __grid_constant__ Call call) {
  ptx::let_next_kernel_start();
  // This kernel starts only after the other has waited for all earlier work, so the biases and padding are written.
  const Selection<BlockCrew> selection(call, blockIdx.x, router_memory);
  ptx::await_last_kernel();
  selection.run();
}

namespace {

struct LogitsBuild {
  void (*function)(Call);
  TileShape tile;
  bool gate_is_fp32;
  int num_threads;
  uint32_t shared_bytes;

  template <class Block>
  static LogitsBuild of(TileShape tile, bool gate_is_fp32) {
    return {logits_kernel<Block>, tile, gate_is_fp32, Block::kThreads, Block::kSharedBytes};
  }
};

const LogitsBuild kBuilds[] = {
    LogitsBuild::of<NarrowTile<Bf16>>(kNarrow, false), LogitsBuild::of<NarrowTile<float>>(kNarrow, true),
    LogitsBuild::of<MediumTile<Bf16>>(kMedium, false), LogitsBuild::of<MediumTile<float>>(kMedium, true),
    LogitsBuild::of<WideTile>(kWide, false),
};

void launch_logits(const Call& call, cudaStream_t stream) {
  const Sizes& sizes = call.sizes;
  for (const LogitsBuild& build : kBuilds)
    if (build.tile == sizes.tile() && build.gate_is_fp32 == sizes.gate_is_fp32)
      enqueue(build.function,
              {dim3(sizes.num_tiles(build.tile), call.num_parts), build.num_threads, build.shared_bytes}, Start::kEarly,
              stream, call);
}

}  // namespace

void preload_router() {
  for (const LogitsBuild& build : kBuilds) preload(build.function, build.shared_bytes);
  preload(select_kernel, Scratch::num_bytes(kMaxExperts));
}

void launch(const Call& call, LaunchLogits* preferred, cudaStream_t stream) {
  const Sizes& sizes = call.sizes;
  if (sizes.num_tokens == 0) return;
  if (!preferred || !preferred(call, stream)) launch_logits(call, stream);
  // A thread for each expert, for as long as the GPU can hold every token's block at once.
  const int affordable = clamped(kResidentThreads / sizes.num_tokens, kLeastSelectThreads, kMostSelectThreads);
  const int num_threads = round_up(lesser(sizes.num_experts, affordable), kWarpThreads);
  enqueue(select_kernel, {dim3(sizes.num_tokens), num_threads, Scratch::num_bytes(sizes.num_experts)}, Start::kEarly,
          stream, call);
}

}  // namespace megamoe::kernels
