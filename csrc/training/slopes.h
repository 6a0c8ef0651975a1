// The derivatives of the functions in core/activation.h. A clamp passes a gradient at its limit, as PyTorch's does.
#pragma once

#include "core/activation.h"

namespace megamoe::training {

using Math = ExactMath;

struct Slopes {
  float gate, up;
};

// Of g * sigmoid(inner(g)).
MEGAMOE_INLINE float gated_slope(float gate, float sigmoid, float inner_slope) {
  return sigmoid + gate * sigmoid * (1 - sigmoid) * inner_slope;
}

MEGAMOE_INLINE Slopes slopes(const ShiftedSwiglu<Math>& f, float gate, float up) {
  const float capped = Math::min_or_nan(gate, f.clamp), sigmoid = Math::sigmoid(f.alpha * capped);
  return {gate > f.clamp ? 0 : gated_slope(capped, sigmoid, f.alpha) * (Math::clip_or_nan(up, f.clamp) + f.beta),
          fabsf(up) > f.clamp ? 0 : capped * sigmoid};
}

MEGAMOE_INLINE Slopes slopes(const PlainSwiglu<Math>& f, float gate, float up) {
  return slopes(ShiftedSwiglu<Math>{f.clamp, 1, 0}, gate, up);
}

MEGAMOE_INLINE Slopes slopes(const SteppedSwiglu<Math>& f, float gate, float up) {
  const float sigmoid = Math::sigmoid(gate), silu = gate * sigmoid;
  return {silu > f.clamp ? 0 : gated_slope(gate, sigmoid, 1) * Math::clip_or_nan(up, f.clamp),
          fabsf(up) > f.clamp ? 0 : Math::min_or_nan(silu, f.clamp)};
}

MEGAMOE_INLINE Slopes slopes(const Situ<Math>& f, float gate, float up) {
  const float sigmoid = Math::sigmoid(gate);
  const float of_gate = Math::tanh(gate * f.inverse_alpha), of_up = Math::tanh(up * f.inverse_beta);
  const float left = f.alpha * of_gate * sigmoid, right = f.beta == 0 ? up : f.beta * of_up;
  return {((1 - of_gate * of_gate) * sigmoid + left * (1 - sigmoid)) * right,
          f.beta == 0 ? left : left * (1 - of_up * of_up)};
}

MEGAMOE_INLINE Slopes slopes(const Geglu<Math>& f, float gate, float up) {
  const float sigmoid = Math::sigmoid(gate * fmaf(gate * gate, f.kCubic, f.kLinear));
  return {gated_slope(gate, sigmoid, fmaf(3 * gate * gate, f.kCubic, f.kLinear)) * up, gate * sigmoid};
}

MEGAMOE_INLINE Slopes slopes(const Relu2&, float value, float) { return {value < 0 ? 0 : 2 * value, 0}; }

}  // namespace megamoe::training
