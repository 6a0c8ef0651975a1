// The whole layer in one persistent launch.
#pragma once

#include "kernels/fused_roles.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

template <class Build>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    mega_moe_kernel(const __grid_constant__ Rank rank, const __grid_constant__ FusedCall call) {
  extern __shared__ FusedShared fused_shared[];
  constexpr size_t kBeforeRing = round_up<size_t>(sizeof(FusedShared) + 4 * kMaxTableWords, gemm::kStageAlignment);
  static_assert(kBeforeRing + Build::MainLoop::kLeastRingBytes <= Build::MainLoop::kLeastSharedBytes);
  const FusedBlock<Build> block(rank, call, *fused_shared);

  // Only a kernel's first 64 KB are fetched quickly from a cold L2. ptxas lays the steps out in this order, then
  // the helpers, the loader first, so that a small call reaches its first load within them.
  block.enter();
  if (warp_index() < gemm::kMathWarps) {
    block.publish_inputs();
    if (!call.inputs.jobs.rows_are_long) block.pull_head_rows();
  }
  if (warp_index() < gemm::kMathWarps) {
    Build::MainLoop::take_math_registers();
    block.check_alone();
    if (call.inputs.jobs.rows_are_long) {
      block.publish_long_rows();
      block.pull_head_rows();
    }
    block.multiply();
    block.sum();
  } else {
    Build::MainLoop::take_helper_registers();
    if (warp_index() > gemm::kMathWarps) block.plan();
    const int helper = warp_index() - gemm::kMathWarps;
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

template <class Build>
FusedKernel fused_kernel() {
  return {mega_moe_kernel<Build>, Build::kFeatures, gemm::kBlockThreads};
}

}  // namespace megamoe::kernels
