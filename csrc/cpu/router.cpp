// The router, with the GPU's segments, parts and selection.
#include "core/team.h"
#include "cpu/backend.h"
#include "cpu/multiply.h"
#include "router/selection.h"

namespace megamoe::cpu {
namespace {

struct SelectingThread : SoloTeam {
  float sum(float value) const { return value; }
};

std::vector<float> widened(const void* values, size_t count, bool is_fp32) {
  if (is_fp32) return {static_cast<const float*>(values), static_cast<const float*>(values) + count};
  std::vector<float> wide(count);
  std::transform(static_cast<const Bf16*>(values), static_cast<const Bf16*>(values) + count, wide.begin(),
                 bf16_to_float);
  return wide;
}

void write_parts(const router::Call& call, const std::vector<float>& gate, int token) {
  const int hidden = call.sizes.hidden;
  const std::vector<float> x = widened(call.x + size_t(token) * hidden, hidden, false);
  for (int expert = 0; expert < call.sizes.num_experts; ++expert) {
    float sum = 0;
    for (int segment = 0, k = 0; k < hidden; ++segment, k += router::kSegmentK) {
      const float products = dot(&x[k], &gate[size_t(expert) * hidden + k], lesser(hidden - k, router::kSegmentK));
      sum = router::add_segment(call.num_parts > 1 ? 0 : sum, products);
      call.part(call.num_parts > 1 ? segment : 0, token)[expert] = sum;
    }
  }
}

}  // namespace

void CpuBackend::route(const router::Call& call) const {
  const router::Sizes& sizes = call.sizes;
  const std::vector<float> gate = widened(call.gate, size_t(sizes.num_experts) * sizes.hidden, sizes.gate_is_fp32);
  std::vector<std::byte> memory(router::Scratch::num_bytes(call));
  const auto scratch = router::Scratch::in(memory.data(), call);
  for (int expert = 0; expert < sizes.num_experts; ++expert) scratch.biases[expert] = call.selection_bias.at(expert);
  for (int token = 0; token < sizes.num_tokens; ++token) {
    write_parts(call, gate, token);
    for (int expert = 0; expert < sizes.num_experts; ++expert) router::score_alone(call, token, expert, scratch);
    router::select_experts(SelectingThread(), call, token, scratch);
  }
}

}  // namespace megamoe::cpu
