// The arguments of the backward pass's own operations. All staged rows here are BF16.
#pragma once

#include "core/calls.h"

namespace megamoe::training {

constexpr int kLineValues = kLineBytes / sizeof(Bf16);
constexpr int kChunkValues = kChunkBytes / sizeof(Bf16);

// A dispatch leaves an expert's rows in no fixed order, and each dispatch in its own. The backward pass numbers them
// by their homes, and reads each where it lies.
struct OrderedRows {
  StagedRows rows;
  const int* places;  // [row], a permutation that keeps each row with its expert
  int width;

  MEGAMOE_INLINE int num_lines() const { return width / kLineValues; }
};

// Of rows that are grouped as for a GEMM.
struct ExpertRows {
  const int* first_rows;  // [expert]
  const int* counts;      // [expert]; negative after a failed dispatch
  int num_experts, max_rows;

  MEGAMOE_INLINE int begin(int expert) const { return clamped(first_rows[expert], 0, max_rows); }
  MEGAMOE_INLINE int count(int expert) const { return clamped(counts[expert], 0, max_rows - begin(expert)); }
  MEGAMOE_INLINE int end() const { return begin(num_experts - 1) + count(num_experts - 1); }
};

// With z the first projection, w the routing weight and h = w * activation(z): from the gradient of h to those of
// z and w. It also makes h again.
struct ActivationGradientCall {
  ExpertRows experts;
  const int* expert_of_row;  // negative for padding
  Activation activation;
  int intermediate;
  // z, which lies as its tokens do, and what it was made from.
  const Bf16* gate_up;
  OrderedRows tokens;
  const Bf16* weights;
  Bias bias;
  const float* routing_weights;
  const Bf16* hidden_gradient;
  const int* hidden_gradient_places;

  StagedRows hidden, gate_up_gradient;
  float* routing_gradient;

  MEGAMOE_INLINE int up_at() const { return activation.is_gated() ? intermediate : 0; }
  MEGAMOE_INLINE int width() const { return up_at() + intermediate; }
};

// out[expert][n][k] is the sum of outputs[row][n] * inputs[row][k] over the expert's rows, in their order.
struct WeightGradientCall {
  ExpertRows experts;
  OrderedRows outputs, inputs;
  void* out;
  bool accumulates;  // into FP32, and does not store BF16
  int num_workers;

  MEGAMOE_INLINE float first_sum(int expert) const { return experts.counts[expert] < 0 ? NAN : 0; }
  MEGAMOE_INLINE size_t index_of(int expert, int n, int k) const {
    return (size_t(expert) * outputs.width + n) * inputs.width + k;
  }

  // Of columns k and k + 1.
  MEGAMOE_INLINE void store(int expert, int n, int k, float first, float second) const {
    const size_t at = index_of(expert, n, k);
    if (accumulates) {
      static_cast<float*>(out)[at] += first;
      static_cast<float*>(out)[at + 1] += second;
    } else {
      static_cast<uint32_t*>(out)[at / 2] = to_bf16(first) | uint32_t(to_bf16(second)) << 16;
    }
  }
};

}  // namespace megamoe::training
