// How biases reach a task's output stage. Each width has its own copy of the code that adds them, so that code has no
// branches: what a GEMM lacks is loaded from a table that changes nothing.
#pragma once

#include "gemm/task.cuh"
#include "ptx/barrier.cuh"

namespace megamoe::gemm {

struct alignas(16) NeutralBiases {
  float biases[2 * kBlockRows] = {};
  float factors[kMaxTileRows] = {};

  constexpr NeutralBiases() {
    for (float& bias : biases) bias = kNoBias;
    for (float& factor : factors) factor = 1;
  }
};

static __device__ const NeutralBiases kNeutralBiases;

// The loader calls this before it arrives at the stage's barrier.
MEGAMOE_DEVICE void load_biases(const Task& task, const Operands& operands, OutputStage layout, uint32_t stage,
                                uint32_t barrier) {
  const PackedWeights& weights = operands.weights;
  const uint32_t size = weights.bias.value_bytes(), half = task.weight_rows(weights) / 2 * size;
  ptx::mbarrier_expect(barrier, 2 * half + task.word_bytes());
  const float* factors = operands.bias_factors ? operands.bias_factors + task.first_row : kNeutralBiases.factors;
  ptx::bulk_load(stage + layout.bias_factors_at(), factors, task.word_bytes(), barrier);

  const uint32_t first = task.expert * weights.num_rows + task.first_block * (kBlockRows >> weights.gated);
  const auto* from = weights.bias.values ? static_cast<const std::byte*>(weights.bias.values) + first * size
                                         : reinterpret_cast<const std::byte*>(kNeutralBiases.biases);
  const uint32_t to = stage + layout.biases_at();
  ptx::bulk_load(to, from, half, barrier);
  from += weights.bias.values && weights.gated ? uint32_t(weights.num_rows) / 2 * size : half;
  ptx::bulk_load(to + half, from, half, barrier);
}

}  // namespace megamoe::gemm
