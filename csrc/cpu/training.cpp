// The backward pass's own operations.
#include <vector>

#include "cpu/backend.h"
#include "training/activation_gradient.h"

namespace megamoe::cpu {

using namespace training;

void CpuBackend::activation_gradient(const ActivationGradientCall& call) const {
  with_function<Math>(call.activation, [&](auto function) {
    for (int row = 0; row < call.experts.end(); ++row)
      call.routing_gradient[row] = ActivationGradient(call, row).run(SoloTeam(), function);
  });
}

// [count][width]
static std::vector<float> decode(const OrderedRows& from, int first_row, int count) {
  std::vector<float> values(size_t(count) * from.width);
  for (size_t at = 0; at < values.size(); at += kChunkValues) {
    const Chunk chunk = Chunk::staged(from.rows, from.places[first_row + at / from.width], at % from.width);
    for (int i = 0; i < kChunkValues; ++i) values[at + i] = chunk[i];
  }
  return values;
}

void CpuBackend::weight_gradient(const WeightGradientCall& call) const {
  const int width = call.inputs.width;
  for (int expert = 0; expert < call.experts.num_experts; ++expert) {
    const int first_row = call.experts.begin(expert), count = call.experts.count(expert);
    const auto outputs = decode(call.outputs, first_row, count), inputs = decode(call.inputs, first_row, count);
    for (int n = 0; n < call.outputs.width; ++n) {
      std::vector<float> sums(width, call.first_sum(expert));
      for (size_t row = 0; row < size_t(count); ++row) {
        const float factor = outputs[row * call.outputs.width + n];
        for (int k = 0; k < width; ++k) sums[k] += factor * inputs[row * width + k];
      }
      for (int k = 0; k < width; k += 2) call.store(expert, n, k, sums[k], sums[k + 1]);
    }
  }
}

}  // namespace megamoe::cpu
