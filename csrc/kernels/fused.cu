// The whole layer in one persistent launch.
#include "kernels/fused_roles.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

using namespace sm90;

static_assert(sizeof(FusedShared) + 4 * kMaxTableWords + kStageAlignment + kLeastRingBytes <= kSharedBytes);

__global__ void __launch_bounds__(kBlockThreads, 1)
    mega_moe_kernel(const __grid_constant__ Rank rank, const __grid_constant__ FusedCall call) {
  extern __shared__ FusedShared fused_shared[];
  const FusedBlock block(rank, call, *fused_shared);
  const int helper = warp_index() - kMathWarps;

  block.enter();
  if (helper < 0) {
    ptx::grow_registers<kMathRegisters>();
    block.publish_inputs();
    block.pull_head_rows();
    block.multiply();
    block.sum();
    block.leave();
  } else {
    ptx::shrink_registers<kHelperRegisters>();
    block.plan();
    if (helper == 0) {
      block.load_operands();
    } else if (helper == 1) {
      block.report_progress();
    } else if (helper == 2) {
      block.pull_tokens();
    } else {
      block.restage_activations();
    }
    block.leave();
  }
}

void preload_fused() { preload(mega_moe_kernel, kSharedBytes); }

void launch(const Rank& rank, const FusedCall& call, cudaStream_t stream) {
  mega_moe_kernel<<<rank.num_workers, kBlockThreads, kSharedBytes, stream>>>(rank, call);
}

}  // namespace megamoe::kernels
