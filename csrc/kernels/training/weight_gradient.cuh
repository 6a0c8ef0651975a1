// One tile of an expert's weight gradient, on mma.sync. The block sums all of the expert's rows itself, in order.
// Each warp multiplies one line of the outputs by one line of the inputs.
#pragma once

#include "device/memory_model.cuh"
#include "ptx/async_copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/transposed_load.cuh"
#include "training/calls.h"

namespace megamoe::training {

class WeightGradientBlock {
  static constexpr int kOutputLines = 2, kInputLines = 4, kStages = 4;
  static constexpr int kMmaSize = 16, kSteps = kLineValues / kMmaSize;

 public:
  static constexpr int kThreads = kOutputLines * kInputLines * kWarpThreads;

 private:
  static constexpr int kStageRows = kThreads / kChunksPerBlock;
  static constexpr uint32_t kPartBytes = kStageRows * kLineBytes;
  static constexpr uint32_t kStageBytes = (kOutputLines + kInputLines) * kPartBytes;

 public:
  static constexpr uint32_t kSharedBytes = kStages * kStageBytes;

  MEGAMOE_INLINE static int tiles_across(const WeightGradientCall& call) {
    return ceil_div(call.inputs.num_lines(), kInputLines);
  }
  static int tiles_of_an_expert(const WeightGradientCall& call) {
    return ceil_div(call.outputs.num_lines(), kOutputLines) * tiles_across(call);
  }

  MEGAMOE_DEVICE WeightGradientBlock(const WeightGradientCall& call, uint32_t memory, int expert, int tile)
      : call_(call),
        memory_(memory),
        expert_(expert),
        first_row_(call.experts.begin(expert)),
        num_rows_(call.experts.count(expert)),
        first_output_line_(tile / tiles_across(call) * kOutputLines),
        first_input_line_(tile % tiles_across(call) * kInputLines) {}

  MEGAMOE_DEVICE void run() const {
    Sums sums;
    const float first_sum = call_.first_sum(expert_);
#pragma unroll
    for (int i = 0; i < kSteps * 2 * kSteps * 4; ++i) sums[i / (8 * kSteps)][i / 4 % (2 * kSteps)][i % 4] = first_sum;
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage, places_for(stage));
    Places next = places_for(kStages - 1);
    for (int stage = 0; stage * kStageRows < num_rows_; ++stage) {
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

  // Of the row that this thread copies a chunk of.
  struct Places {
    int output, input;
    bool exists;
  };

  MEGAMOE_DEVICE int output_line() const { return threadIdx.x / kWarpThreads / kInputLines; }
  MEGAMOE_DEVICE int input_line() const { return threadIdx.x / kWarpThreads % kInputLines; }
  MEGAMOE_DEVICE bool has_work() const {
    return first_output_line_ + output_line() < call_.outputs.num_lines() &&
           first_input_line_ + input_line() < call_.inputs.num_lines();
  }
  MEGAMOE_DEVICE uint32_t address(int stage, int part, uint32_t row, uint32_t chunk) const {
    return memory_ + stage % kStages * kStageBytes + part * kPartBytes + row * kLineBytes + swizzled_chunk(row, chunk);
  }

  MEGAMOE_DEVICE Places places_for(int stage) const {
    const int row = stage * kStageRows + threadIdx.x / kChunksPerBlock;
    if (row >= num_rows_) return {0, 0, false};
    return {call_.outputs.places[first_row_ + row], call_.inputs.places[first_row_ + row], true};
  }

  // Rows past the expert's last are zeros.
  MEGAMOE_DEVICE void load(int stage, Places places) const {
    const int row = threadIdx.x / kChunksPerBlock, chunk = threadIdx.x % kChunksPerBlock;
    const auto copy = [&](int part, const OrderedRows& from, int line, int place) {
      if (stage * kStageRows < num_rows_ && line < from.num_lines())
        ptx::copy_async(address(stage, part, row, chunk), from.rows.chunk(line, place, chunk), places.exists);
    };
#pragma unroll
    for (int i = 0; i < kOutputLines; ++i) copy(i, call_.outputs, first_output_line_ + i, places.output);
#pragma unroll
    for (int i = 0; i < kInputLines; ++i) copy(kOutputLines + i, call_.inputs, first_input_line_ + i, places.input);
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
    const int first_n = (first_output_line_ + output_line()) * kLineValues + lane / 4;
    const int first_k = (first_input_line_ + input_line()) * kLineValues + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < 2 * kSteps; ++n)
#pragma unroll
      for (int k = 0; k < 2 * kSteps; ++k)
        call_.store(expert_, first_n + 8 * n, first_k + 8 * k, sums[n / 2][k][n % 2 * 2],
                    sums[n / 2][k][n % 2 * 2 + 1]);
  }

  const WeightGradientCall& call_;
  uint32_t memory_;
  int expert_, first_row_, num_rows_, first_output_line_, first_input_line_;
};

}  // namespace megamoe::training
