// The router's GPU kernels and their launcher, compiled for the CPU. tests/routers.py builds and calls it.
#include "instructions.h"
// After what stands for CUDA.
#include "kernels/router.cu"

namespace megamoe::kernels {
uint4 router_memory[simulated::kSharedBytes / sizeof(uint4)];
}

using namespace megamoe;

// The two biases are FP32. Returns the rule that a kernel broke, or null.
extern "C" const char* route(int num_tokens, int hidden, int num_experts, int gate_is_fp32, int scoring, int topk,
                             int num_groups, int topk_groups, int renormalize, float scale, const char* x,
                             const char* gate, const float* gate_bias, const float* selection_bias,
                             const bool* is_padding, float* parts, float* logits, int64_t* ids, float* weights,
                             int reversed) {
  const router::Sizes sizes{num_tokens, hidden, num_experts, bool(gate_is_fp32)};
  const router::Rule rule{router::Scoring(scoring), topk, num_groups, topk_groups, bool(renormalize), scale};
  simulated::gpu.shared = reinterpret_cast<char*>(kernels::router_memory);
  simulated::gpu.reversed = reversed;
  simulated::gpu.readable = {{x, x + size_t(num_tokens) * hidden * 2},
                             {gate, gate + size_t(num_experts) * hidden * (gate_is_fp32 ? 4 : 2)}};
  static std::string error;
  try {
    kernels::preload_router();
    kernels::launch({sizes,
                     rule,
                     reinterpret_cast<const Bf16*>(x),
                     gate,
                     {gate_bias},
                     {selection_bias},
                     is_padding,
                     parts,
                     logits,
                     ids,
                     weights},
                    nullptr, nullptr);
    return nullptr;
  } catch (const std::exception& broken) {
    return (error = broken.what()).c_str();
  }
}
