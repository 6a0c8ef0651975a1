// The math warps: both GEMMs with their epilogues, and the final sum.
#pragma once

#include "device/sum.cuh"
#include "epilogue/activation.cuh"
#include "epilogue/store.cuh"
#include "gemm/math.cuh"
#include "kernels/fused/loader.cuh"

namespace megamoe::kernels::fused {

template <class Build>
MEGAMOE_DEVICE void multiply(const Block<Build>& block) {
  const auto finish_slab = [&](const gemm::Task& task, const epilogue::OutputSlab& slab) {
    if (task.layer == Layer::kUp) {
      if constexpr (Build::Tokens::kHasScales) {
        epilogue::store_quantized_activations(slab, block.call.activation, block.rank, task.first_row);
      } else {
        // The code prefetch has no tokens, and may run before the plan is made.
        const int capacity = slab.num_tokens > 0 ? block.schedule().ring_capacity() : 0;
        const StagedRows to = block.rank.ring_staged_activations(capacity);
        epilogue::store_staged_activations(slab, block.call.activation, to, task.first_row);
      }
    } else {
      epilogue::store_rows(slab, block.call.down, [&](int token) {
        const Home home = slab.tag<Home>(token);
        return task.is_shared ? block.call.shared_result_row(home) : block.rank.pushed_row(home);
      });
    }
  };
  gemm::run_tasks<Build>(block.pipeline, ItemSource<Build>{block}, block.record, finish_slab);
}

template <class Build>
MEGAMOE_DEVICE void sum(const Block<Build>& block) {
  sum_results<2>(block.rank, block.protocol(), block.call.inputs.routing,
                 Build::has(kSharedExpert) ? block.call.shared : SharedRows(), block.call.y,
                 warp_index() * gridDim.x + blockIdx.x, gridDim.x * gemm::kMathWarps, block.record);
  block.record(Activity::kNone);
}

}  // namespace megamoe::kernels::fused
