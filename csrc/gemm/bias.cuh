// How biases reach a task's output stage, and how the math warps read them there. Each width has its own copy of the
// code that adds them, so that code has no branches: what a GEMM lacks is loaded from a table that changes nothing.
#pragma once

#include "gemm/pipeline.cuh"
#include "ptx/convert.cuh"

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
MEGAMOE_DEVICE void load_biases(const Task& task, const Operands& operands, uint32_t stage, uint32_t barrier) {
  const PackedWeights& weights = operands.weights;
  const uint32_t size = weights.bias.value_bytes(), half = task.weight_rows(weights) / 2 * size;
  ptx::mbarrier_expect(barrier, 2 * half + task.word_bytes());
  const float* factors = operands.bias_factors ? operands.bias_factors + task.first_row : kNeutralBiases.factors;
  ptx::bulk_load(stage + task.output_stage().bias_factors_at(), factors, task.word_bytes(), barrier);

  const uint32_t first = task.expert * weights.num_rows + task.first_block * (kBlockRows >> weights.gated);
  const auto* from = weights.bias.values ? static_cast<const std::byte*>(weights.bias.values) + first * size
                                         : reinterpret_cast<const std::byte*>(kNeutralBiases.biases);
  const uint32_t to = stage + task.output_stage().biases_at();
  ptx::bulk_load(to, from, half, barrier);
  from += weights.bias.values && weights.gated ? uint32_t(weights.num_rows) / 2 * size : half;
  ptx::bulk_load(to + half, from, half, barrier);
}

// In one word, which is all that the main loop can spare.
struct BiasForm {
  uint32_t bits;

  MEGAMOE_DEVICE static BiasForm of(const PackedWeights& weights) {
    return {weights.gated + 2u * weights.bias.is_bf16};
  }

  // The biases of a packed row of the task, and of the one eight below it.
  MEGAMOE_DEVICE void read(uint32_t base, OutputStage stage, uint32_t row, float (&biases)[2]) const {
    const bool gated = bits & 1, is_bf16 = bits & 2;
    const uint32_t index = gated ? ungated_row(row, stage.num_blocks * kBlockRows) : row;
    const uint32_t word = base + stage.biases_at() + (index >> is_bf16) * 4;
    const uint32_t selector = !is_bf16 ? 0x3210 : index % 2 ? 0x3244 : 0x1044;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      biases[half] = __uint_as_float(ptx::prmt(ptx::load_shared<uint32_t>(word + half * (32 >> is_bf16)), 0, selector));
  }
};

}  // namespace megamoe::gemm
