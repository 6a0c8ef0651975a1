// The whole layer in one persistent launch.
#pragma once

#include "kernels/fused_roles.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

static_assert(sizeof(FusedShared) + 4 * kMaxTableWords + sm90::kStageAlignment + sm90::kLeastRingBytes <=
              sm90::kSharedBytes);

template <bool kWithBiases, class Recorder>
__global__ void __launch_bounds__(sm90::kBlockThreads, 1)
    mega_moe_kernel(const __grid_constant__ Rank rank, const __grid_constant__ FusedCall call) {
  extern __shared__ FusedShared fused_shared[];
  const FusedBlock<kWithBiases, Recorder> block(rank, call, *fused_shared);

  // Only a kernel's first 64 KB are fetched quickly from a cold L2. ptxas lays the steps out in this order, then
  // the helpers, the loader first, so that a small call reaches its first load within them.
  block.enter();
  if (warp_index() < sm90::kMathWarps) {
    block.publish_inputs();
    if (!call.inputs.jobs.rows_are_long) block.pull_head_rows();
  }
  if (warp_index() < sm90::kMathWarps) {
    ptx::grow_registers<sm90::kMathRegisters>();
    block.check_alone();
    if (call.inputs.jobs.rows_are_long) {
      block.publish_long_rows();
      block.pull_head_rows();
    }
    block.multiply();
    block.sum();
  } else {
    ptx::shrink_registers<sm90::kHelperRegisters>();
    if (warp_index() > sm90::kMathWarps) block.plan();
    const int helper = warp_index() - sm90::kMathWarps;
    if (helper >= 2) {
      if (helper == 2) {
        block.account_for_call();
        block.pull_tokens();
      }
      block.restage_activations(helper == 2);
    } else if (helper == 1) {
      block.report_progress();
    } else {
      block.load_operands();
    }
    block.leave();
  }
}

template <bool kWithBiases, class Recorder>
void launch_fused(const Rank& rank, const FusedCall& call, cudaStream_t stream) {
  mega_moe_kernel<kWithBiases, Recorder>
      <<<rank.num_workers, sm90::kBlockThreads, sm90::kSharedBytes, stream>>>(rank, call);
}

}  // namespace megamoe::kernels
