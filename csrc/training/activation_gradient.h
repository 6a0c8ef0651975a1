// One row of an ActivationGradientCall, by a team.
#pragma once

#include "training/calls.h"
#include "training/slopes.h"

namespace megamoe::training {

struct alignas(kChunkBytes) Chunk {
  Bf16 values[kChunkValues];

  MEGAMOE_INLINE static Chunk at(const void* address) { return *static_cast<const Chunk*>(address); }
  MEGAMOE_INLINE static Chunk& staged(const StagedRows& rows, int row, int column) {
    return *reinterpret_cast<Chunk*>(rows.chunk(column / kLineValues, row, column % kLineValues / kChunkValues));
  }
  MEGAMOE_INLINE float operator[](int i) const { return bf16_to_float(values[i]); }
};

class ActivationGradient {
 public:
  MEGAMOE_INLINE ActivationGradient(const ActivationGradientCall& call, int row)
      : call_(call), row_(row), expert_(call.expert_of_row[row]), place_(call.tokens.places[row]) {}

  // Returns this lane's part of the routing weight's gradient.
  template <class Team, class Function>
  MEGAMOE_INLINE float run(const Team& team, const Function& function) const {
    if (expert_ < 0) return 0;
    const Bf16* gate_up = call_.gate_up + size_t(place_) * call_.width();
    const Bf16* of_hidden = call_.hidden_gradient + size_t(call_.hidden_gradient_places[row_]) * call_.intermediate;
    const float weight = call_.routing_weights[place_];
    float of_weight = 0;
    for (int column = team.lane() * kChunkValues; column < call_.intermediate; column += Team::kSize * kChunkValues) {
      const Chunk gates = Chunk::at(gate_up + column), ups = Chunk::at(gate_up + call_.up_at() + column);
      const Chunk upstream = Chunk::at(of_hidden + column);
      Chunk hidden, of_gates, of_ups;
      MEGAMOE_UNROLLED
      for (int i = 0; i < kChunkValues; ++i) {
        const float gate = settled(gates[i], column + i, [&](float value) { return is_gate_clamped(value); });
        const float up = settled(ups[i], call_.up_at() + column + i, [&](float value) { return is_up_clamped(value); });
        const float activated = function(gate, up);
        const Slopes slope = slopes(function, gate, up);
        of_weight = fmaf(upstream[i], activated, of_weight);
        hidden.values[i] = to_bf16(activated * weight);
        of_gates.values[i] = to_bf16(upstream[i] * weight * slope.gate);
        of_ups.values[i] = to_bf16(upstream[i] * weight * slope.up);
      }
      Chunk::staged(call_.hidden, row_, column) = hidden;
      Chunk::staged(call_.gate_up_gradient, row_, column) = of_gates;
      if (kIsGated<Function>) Chunk::staged(call_.gate_up_gradient, row_, call_.up_at() + column) = of_ups;
    }
    return of_weight;
  }

 private:
  MEGAMOE_INLINE bool is_up_clamped(float up) const { return fabsf(up) > call_.activation.clamp; }
  MEGAMOE_INLINE bool is_gate_clamped(float gate) const {
    const Activation& a = call_.activation;
    return gate > a.clamp && (a.kind != ActivationKind::kSwigluStep || gate * Math::sigmoid(gate) > a.clamp);
  }

  // A slope jumps at a clamp, so the few values that BF16 rounds across one would cost several percent of the
  // gradient. Those that may have been are worked out again, and not rounded.
  template <class IsClamped>
  MEGAMOE_INLINE float settled(float rounded, int column, IsClamped is_clamped) const {
    constexpr float kMostRounding = 0x1p-8f;
    const bool is_clear = is_clamped(rounded * (1 - kMostRounding)) == is_clamped(rounded * (1 + kMostRounding));
    return __builtin_expect(is_clear, true) ? rounded : projection(column);
  }

  MEGAMOE_INLINE float projection(int column) const {
    const size_t weight_row = size_t(expert_) * call_.width() + column;
    float sum = call_.bias.at(weight_row);
    MEGAMOE_ROLLED
    for (int k = 0; k < call_.tokens.width; k += kChunkValues) {
      const Chunk token = Chunk::staged(call_.tokens.rows, place_, k);
      const Chunk weights = Chunk::at(call_.weights + weight_row * call_.tokens.width + k);
      MEGAMOE_UNROLLED
      for (int i = 0; i < kChunkValues; ++i) sum = fmaf(token[i], weights[i], sum);
    }
    return sum;
  }

  const ActivationGradientCall& call_;
  int row_, expert_, place_;
};

}  // namespace megamoe::training
