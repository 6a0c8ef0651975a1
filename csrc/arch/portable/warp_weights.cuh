// A warp's 16 weight rows from each of kSlabs slabs of one K block, made ready once for all the tile's tokens.
// In multiply(), `line` is this lane's chunk among the first four of a token, and `token` the first of eight.
#pragma once

#include "gemm/block.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

namespace megamoe::portable {

using namespace gemm;
using ptx::HalfQuad;

template <class Code, int kSlabs, bool kIsScaled>
class WarpWeights;

template <int kSlabs, bool kIsScaled>
class WarpWeights<Fp8, kSlabs, kIsScaled> {
  static_assert(kSlabs == 1 || !kIsScaled);

 public:
  float2 scales = {1, 1};  // of the upper row, and of the lower

  MEGAMOE_DEVICE void set(int slab, int step, const uint32_t (&codes)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks_[slab][2 * step + i / 2][i % 2] = HalfQuad::of(codes[i]);
  }

  template <int kWidth>
  MEGAMOE_DEVICE void multiply(uint32_t line, int token, Accumulator<kWidth> (&accumulators)[kSlabs]) const {
    float products[kSlabs][4];
    const auto for_each_sum = [&](auto run) {
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i)
        run(accumulators[i / 4].values[token / 2 + i % 4], products[i / 4][i % 4], i & 2 ? scales.y : scales.x);
    };
    for_each_sum([](float sum, float& product, float) { product = kIsScaled ? 0 : sum; });
#pragma unroll
    for (int first = 0; first < kChunksPerBlock; first += 4) {
      uint32_t codes[4];
      ptx::load_matrices((line ^ first * kChunkBytes) + token * kLineBytes, codes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto tokens = HalfQuad::of(codes[i]);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          ptx::mma(products[slab], chunks_[slab][first + i][0], chunks_[slab][first + i][1], tokens);
      }
    }
    for_each_sum(
        [](float& sum, float product, float scale) { sum = kIsScaled ? add_k_block(sum, product, scale) : product; });
  }

 private:
  HalfQuad chunks_[kSlabs][kChunksPerBlock][2];  // of the upper row, and of the lower
};

template <int kSlabs>
class WarpWeights<Bf16, kSlabs, false> {
 public:
  MEGAMOE_DEVICE void set(int slab, int step, const uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) steps_[slab][step][i] = pairs[i];
  }

  template <int kWidth>
  MEGAMOE_DEVICE void multiply(uint32_t line, int token, Accumulator<kWidth> (&accumulators)[kSlabs]) const {
#pragma unroll
    for (int first = 0; first < kSteps; first += 2) {
      uint32_t pairs[4];
      ptx::load_matrices((line ^ first * kStepBytes) + token * kLineBytes, pairs);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        auto& sums = reinterpret_cast<float (&)[4]>(accumulators[i / 2].values[token / 2]);
        ptx::mma(sums, steps_[i / 2][first + i % 2], pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  uint32_t steps_[kSlabs][kSteps][4];
};

}  // namespace megamoe::portable
