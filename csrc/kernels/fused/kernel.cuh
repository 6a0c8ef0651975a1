// The whole layer in one persistent launch.
#pragma once

#include "kernels/fused/math.cuh"
#include "kernels/fused/planner.cuh"
#include "kernels/fused/prefetch.cuh"
#include "kernels/fused/puller.cuh"
#include "kernels/fused/reporter.cuh"
#include "kernels/fused/restager.cuh"
#include "kernels/fused/sender.cuh"
#include "kernels/launch.h"

namespace megamoe::kernels {

template <class Build>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    mega_moe_kernel(const __grid_constant__ Rank rank, const __grid_constant__ FusedCall call) {
  extern __shared__ fused::SharedStorage fused_shared[];
  constexpr size_t kBeforeRing = round_up<size_t>(sizeof(fused::SharedStorage) + 4 * kMaxTableWords, kStageAlignment);
  static_assert(kBeforeRing + Build::MainLoop::kLeastRingBytes + fused::Block<Build>::kPullWindowBytes <=
                Build::MainLoop::kLeastSharedBytes);
  const fused::Block<Build> block(rank, call, *fused_shared);

  // Only a kernel's first 64 KB are fetched quickly from a cold L2. ptxas lays the steps out in this order, then
  // the helpers, the loader first, so that a small call reaches its first load within them.
  constexpr bool kQuantizes = Build::Tokens::kHasScales;
  enter(block);
  if (warp_index() < gemm::kMathWarps) {
    publish_inputs(block);
    if (!kQuantizes || !call.inputs.jobs.rows_are_long) pull_head_rows(block);
  }
  if (warp_index() < gemm::kMathWarps) {
    Build::MainLoop::take_math_registers();
    check_alone(block);
    if (kQuantizes && call.inputs.jobs.rows_are_long) {
      publish_long_rows(block);
      pull_head_rows(block);
    }
    multiply(block);
    sum(block);
  } else {
    Build::MainLoop::take_helper_registers();
    const auto helper = fused::helper_role();
    if (helper == fused::kLoader) prefetch_code_and_maps(block);
    if (helper == fused::kReporter) {
      prefetch_weights(block);
    } else {
      plan(block);
    }
    if (helper >= fused::kPuller) {
      if (helper == fused::kPuller) account_for_call(block);
      // With nothing to restage, both pull.
      if (helper == fused::kPuller || !kQuantizes) pull_tokens(block, !kQuantizes && helper == fused::kRestager);
      if constexpr (kQuantizes) restage_activations(block, helper == fused::kPuller);
    } else if (helper == fused::kReporter) {
      report_progress(block);
    } else {
      load_operands(block);
    }
    leave(block);
  }
}

template <class Build>
FusedKernel fused_kernel() {
  return {mega_moe_kernel<Build>, Build::kFeatures, gemm::kBlockThreads};
}

}  // namespace megamoe::kernels
