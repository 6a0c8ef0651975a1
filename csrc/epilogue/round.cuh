// What precedes every epilogue: scales the accumulators, adds the biases, rounds to BF16 and transposes.
#pragma once

#include "epilogue/output_stage.cuh"
#include "ptx/convert.cuh"

namespace megamoe::epilogue {

// How a task's biases lie in its output stage. It is one word, which is all that the main loop can spare.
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

template <bool kWithTokenScales, bool kWithBiases, int kWidth, class Accumulator>
MEGAMOE_DEVICE void write_slab(const Accumulator& accumulator, BiasForm form, uint32_t base, OutputStage stage,
                               int slab, int thread) {
  const int warp = thread / kWarpThreads, lane = thread % kWarpThreads, row = slab * kSlabRows + warp * 16 + lane / 4;
  const uint32_t row_scales = base + stage.row_scales_at() + row * 4;
  const float row_scale[] = {ptx::load_shared<float>(row_scales), ptx::load_shared<float>(row_scales + 8 * 4)};
  const uint32_t token_scales = base + stage.token_scales_at() + lane % 4 * sizeof(float2);
  const uint32_t to = base + stage.slab_at(slab) + OutputSlab::chunk_at(lane % 8, 2 * warp + lane / 8 % 2);

  float bias[2] = {};
  if constexpr (kWithBiases) form.read(base, stage, row, bias);
  const uint32_t factors = token_scales + (stage.bias_factors_at() - stage.token_scales_at());

  // Scales are read one step ahead: the compiler will not move a load past the store.
  float2 next_scale{1, 1}, next_factor{};
  auto read_ahead = [&](int j) {
    if constexpr (kWithTokenScales) next_scale = ptx::load_shared<float2>(token_scales + j * 8 * 4);
    if constexpr (kWithBiases) next_factor = ptx::load_shared<float2>(factors + j * 8 * 4);
  };
  read_ahead(0);
#pragma unroll
  for (int j = 0; j < kWidth / 8; ++j) {
    const float2 token_scale = next_scale, factor = next_factor;
    if (j + 1 < kWidth / 8) read_ahead(j + 1);
    auto rounded = [&](int half) {
      const float2 sum = accumulator.total(2 * j + half);
      float2 output{apply_scales(sum.x, row_scale[half], token_scale.x),
                    apply_scales(sum.y, row_scale[half], token_scale.y)};
      if constexpr (kWithBiases)
        output = {add_bias(output.x, bias[half], factor.x), add_bias(output.y, bias[half], factor.y)};
      return ptx::to_bf16_pair(output.x, output.y);
    };
    ptx::store_transposed(to + j * 8 * kLineBytes, rounded(0), rounded(1));
  }
}

}  // namespace megamoe::epilogue
