// One tile of an expert's weight gradient, on mma.sync. The block sums all of the expert's rows itself, in order.
// Each warp multiplies one line of the outputs by one line of the inputs.
#pragma once

#include "device/memory_model.cuh"
#include "kernels/training/gradient_tile.h"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/transposed_load.cuh"

namespace megamoe::training {

class PortableGradient {
  static constexpr int kOutputLines = GradientTile::kOutputLines, kInputLines = GradientTile::kInputLines, kStages = 4;
  static constexpr int kMmaSize = 16, kSteps = kLineValues / kMmaSize;

 public:
  static constexpr int kThreads = kOutputLines * kInputLines * kWarpThreads;

 private:
  static constexpr int kStageRows = kThreads / kChunksPerBlock;
  static constexpr uint32_t kPartBytes = kStageRows * kLineBytes;
  static constexpr uint32_t kStageBytes = (kOutputLines + kInputLines) * kPartBytes;

 public:
  static constexpr uint32_t kSharedBytes = kStages * kStageBytes;

  MEGAMOE_DEVICE PortableGradient(const WeightGradientCall& call, uint32_t memory, int expert, int tile)
      : call_(call), memory_(memory), tile_(call, expert, tile) {}

  MEGAMOE_DEVICE void run() const {
    Sums sums;
    const float first_sum = call_.first_sum(tile_.expert);
#pragma unroll
    for (int i = 0; i < kSteps * 2 * kSteps * 4; ++i) sums[i / (8 * kSteps)][i / 4 % (2 * kSteps)][i % 4] = first_sum;
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage, places_for(stage));
    Places next = places_for(kStages - 1);
    for (int stage = 0; stage * kStageRows < tile_.num_rows; ++stage) {
      ptx::await_copies<kStages - 2>();
      __syncthreads();  // This stage has arrived, and every warp is done with the last.
      load(stage + kStages - 1, next);
      next = places_for(stage + kStages);
      if (has_work()) multiply(stage, sums);
    }
    if (has_work()) store(sums);
  }

 private:
  using Sums = float[kSteps][2 * kSteps][4];
  using Places = GradientTile::Places;

  MEGAMOE_DEVICE int output_line() const { return threadIdx.x / kWarpThreads / kInputLines; }
  MEGAMOE_DEVICE int input_line() const { return threadIdx.x / kWarpThreads % kInputLines; }
  MEGAMOE_DEVICE bool has_work() const {
    return tile_.has_output_line(output_line()) && tile_.has_input_line(input_line());
  }
  MEGAMOE_DEVICE uint32_t address(int stage, int part, uint32_t row, uint32_t chunk) const {
    return memory_ + stage % kStages * kStageBytes + part * kPartBytes + row * kLineBytes + swizzled_chunk(row, chunk);
  }

  // Of the row that this thread copies a chunk of.
  MEGAMOE_DEVICE Places places_for(int stage) const {
    return tile_.places(stage * kStageRows + threadIdx.x / kChunksPerBlock);
  }

  MEGAMOE_DEVICE void load(int stage, Places places) const {
    const int row = threadIdx.x / kChunksPerBlock, chunk = threadIdx.x % kChunksPerBlock;
    if (stage * kStageRows < tile_.num_rows)
      tile_.for_each_chunk(places, chunk, [&](int part, const uint8_t* from) {
        ptx::copy_async(address(stage, part, row, chunk), from, places.exists);
      });
    ptx::commit_copies();
  }

  MEGAMOE_DEVICE void multiply(int stage, Sums& sums) const {
    const int lane = WarpTeam().lane();
#pragma unroll
    for (int first = 0; first < kStageRows; first += kMmaSize) {
      // A step's four matrices are its two chunks of the first eight rows, and then of the next eight.
      const int row = first + lane / 16 * 8 + lane % 8, chunk = lane / 8 % 2;
      uint32_t outputs[kSteps][4], inputs[kSteps][4];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::load_transposed_matrices(address(stage, output_line(), row, 2 * step + chunk), outputs[step]);
        ptx::load_transposed_matrices(address(stage, kOutputLines + input_line(), row, 2 * step + chunk), inputs[step]);
      }
#pragma unroll
      for (int n = 0; n < kSteps; ++n)
#pragma unroll
        for (int k = 0; k < 2 * kSteps; ++k)
          ptx::mma(sums[n][k], outputs[n], inputs[k / 2][k % 2], inputs[k / 2][2 + k % 2]);
    }
  }

  MEGAMOE_DEVICE void store(const Sums& sums) const {
    const int lane = WarpTeam().lane();
    const int first_n = (tile_.first_output_line + output_line()) * kLineValues + lane / 4;
    const int first_k = (tile_.first_input_line + input_line()) * kLineValues + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < 2 * kSteps; ++n)
#pragma unroll
      for (int k = 0; k < 2 * kSteps; ++k)
        call_.store(tile_.expert, first_n + 8 * n, first_k + 8 * k, sums[n / 2][k][n % 2 * 2],
                    sums[n / 2][k][n % 2 * 2 + 1]);
  }

  const WeightGradientCall& call_;
  uint32_t memory_;
  GradientTile tile_;
};

}  // namespace megamoe::training
