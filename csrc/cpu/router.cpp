// The router, with the GPU's segments, parts and selection.
#include "cpu/backend.h"
#include "cpu/multiply.h"
#include "router/selection.h"

namespace megamoe::cpu {
namespace {

struct SoloCrew {
  template <class Run>
  void for_each(int count, Run run) const {
    for (int index = 0; index < count; ++index) run(index);
  }
  void sync() const {}
  int increment(int* counter) const { return (*counter)++; }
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
    for (int part = 0, k = 0; part < call.num_parts; ++part) {
      float sum = 0;
      for (const int end = lesser(k + call.part_k, hidden); k < end;) {
        float span = 0;
        for (const int span_end = lesser(k + router::kSpanK, end); k < span_end; k += router::kSegmentK)
          span = router::add_segment(
              span, dot(&x[k], &gate[size_t(expert) * hidden + k], lesser(hidden - k, router::kSegmentK)));
        sum = router::add_segment(sum, span);
      }
      call.part(part, token)[expert] = sum;
    }
  }
}

}  // namespace

void CpuBackend::route(const router::Call& call) const {
  const router::Sizes& sizes = call.sizes;
  const std::vector<float> gate = widened(call.gate, size_t(sizes.num_experts) * sizes.hidden, sizes.gate_is_fp32);
  std::vector<std::byte> memory(router::Scratch::num_bytes(sizes.num_experts));
  for (int token = 0; token < sizes.num_tokens; ++token) {
    write_parts(call, gate, token);
    router::Selection<SoloCrew>(call, token, memory.data()).run();
  }
}

}  // namespace megamoe::cpu
