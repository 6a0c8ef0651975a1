// The math warps' first role: they route this rank's slots, and stage its tokens where peers can pull them.
#pragma once

#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

template <class Build>
MEGAMOE_DEVICE void publish_inputs(const Block<Build>& block) {
  // A build with two encodings for FP8 tokens has the least room in its first 64 KB.
  constexpr int kIdsInFlight = Build::kMixesEncodings && Build::Tokens::kHasScales ? 6 : 8;
  megamoe::publish_inputs<typename Build::Tokens, gemm::kMathWarps, kIdsInFlight>(
      block.rank, block.protocol(), block.call.inputs, block.shared.inputs, block.tables(), block.record);
}

template <class Build>
MEGAMOE_DEVICE void publish_long_rows(const Block<Build>& block) {
  megamoe::publish_long_rows<gemm::kMathWarps>(block.rank, block.protocol(), block.call.inputs, block.shared.inputs,
                                               block.record);
}

template <class Build>
MEGAMOE_DEVICE void check_alone(const Block<Build>& block) {
  block.protocol().check_alone(ThreadGroup<gemm::kMathWarps>::read(block.ticket(Queue::kWorkers)));
  __syncwarp();
}

}  // namespace megamoe::kernels::fused
