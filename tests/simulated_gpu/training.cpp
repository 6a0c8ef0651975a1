// The backward pass's GPU kernels and their launchers, compiled for the CPU. tests/test_gradient_kernels.py calls it.
#include "instructions.h"
// After what stands for CUDA.
#include "kernels/training.cu"

namespace megamoe::kernels {
uint4 training_memory[simulated::kSharedBytes / sizeof(uint4)];
}

using namespace megamoe;
using namespace training;

// Each returns the rule that a kernel broke, or null.
template <class Call>
static const char* run(const Call& call, bool reversed) {
  simulated::gpu.shared = reinterpret_cast<char*>(kernels::training_memory);
  simulated::gpu.reversed = reversed;
  static std::string error;
  try {
    kernels::preload_training();
    kernels::launch(call, nullptr);
    return nullptr;
  } catch (const std::exception& broken) {
    return (error = broken.what()).c_str();
  }
}

extern "C" const char* weight_gradient(const int* first_rows, const int* counts, int num_experts, int max_rows,
                                       uint8_t* outputs, const int* output_places, int n, uint8_t* inputs,
                                       const int* input_places, int k, void* out, int accumulates, int reversed) {
  const auto range = [&](uint8_t* rows, int width) {
    return std::pair((const char*)rows, (const char*)rows + size_t(max_rows) * width * sizeof(Bf16));
  };
  simulated::gpu.readable = {range(outputs, n), range(inputs, k)};
  return run(WeightGradientCall{{first_rows, counts, num_experts, max_rows},
                                {{outputs, nullptr, max_rows}, output_places, n},
                                {{inputs, nullptr, max_rows}, input_places, k},
                                out,
                                bool(accumulates),
                                1},
             reversed);
}

// Of SwiGLU with a clamp of 2, and no bias.
extern "C" const char* activation_gradient(const int* first_rows, const int* counts, int num_experts, int max_rows,
                                           const int* expert_of_row, int intermediate, const Bf16* gate_up,
                                           uint8_t* tokens, const int* places, int hidden_size, const Bf16* weights,
                                           const float* routing_weights, const Bf16* of_hidden, const int* its_places,
                                           uint8_t* hidden, uint8_t* of_gate_up, float* of_routing) {
  return run(ActivationGradientCall{{first_rows, counts, num_experts, max_rows},
                                    expert_of_row,
                                    {2, false},
                                    intermediate,
                                    gate_up,
                                    {{tokens, nullptr, max_rows}, places, hidden_size},
                                    weights,
                                    {},
                                    routing_weights,
                                    of_hidden,
                                    its_places,
                                    {hidden, nullptr, max_rows},
                                    {of_gate_up, nullptr, max_rows},
                                    of_routing},
             false);
}
