// The activations, each a function of a gate and an up value. docs/arithmetic.md gives their order of operations.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/portable.h"

namespace megamoe {

enum class ActivationKind : int { kSwiglu, kSwigluStep, kSitu, kGeglu, kRelu2 };

struct Activation {
  float clamp;  // infinity for none
  bool fast_math;
  ActivationKind kind = ActivationKind::kSwiglu;
  float alpha = 1, beta = 0;
  // For SiTU. The host divides once, so that no slab has to.
  float inverse_alpha = 1 / (alpha == 0 ? 1 : alpha), inverse_beta = 1 / (beta == 0 ? 1 : beta);

  MEGAMOE_INLINE bool is_plain() const { return kind == ActivationKind::kSwiglu && alpha == 1 && beta == 0; }
  MEGAMOE_INLINE bool is_gated() const { return kind != ActivationKind::kRelu2; }
};

// A `Math` has these four functions. Plain fminf would turn a NaN into the limit.
struct ExactMath {
  MEGAMOE_INLINE static float min_or_nan(float value, float limit) { return value > limit ? limit : value; }
  MEGAMOE_INLINE static float clip_or_nan(float value, float limit) {
    return fabsf(value) > limit ? copysignf(limit, value) : value;
  }
  MEGAMOE_INLINE static float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }
  MEGAMOE_INLINE static float tanh(float value) { return tanhf(value); }
};

template <class Math>
struct PlainSwiglu {
  float clamp;

  MEGAMOE_INLINE float operator()(float gate, float up) const {
    gate = Math::min_or_nan(gate, clamp);
    return gate * Math::sigmoid(gate) * Math::clip_or_nan(up, clamp);
  }
};

template <class Math>
struct ShiftedSwiglu {
  float clamp, alpha, beta;

  MEGAMOE_INLINE float operator()(float gate, float up) const {
    gate = Math::min_or_nan(gate, clamp);
    return gate * Math::sigmoid(alpha * gate) * (Math::clip_or_nan(up, clamp) + beta);
  }
};

template <class Math>
struct SteppedSwiglu {
  float clamp;

  MEGAMOE_INLINE float operator()(float gate, float up) const {
    return Math::min_or_nan(gate * Math::sigmoid(gate), clamp) * Math::clip_or_nan(up, clamp);
  }
};

template <class Math>
struct Situ {
  float alpha, beta, inverse_alpha, inverse_beta;

  MEGAMOE_INLINE float operator()(float gate, float up) const {
    const float capped = beta * Math::tanh(up * inverse_beta);
    return alpha * Math::tanh(gate * inverse_alpha) * Math::sigmoid(gate) * (beta == 0 ? up : capped);
  }
};

// GELU's tanh form, as a sigmoid, which keeps the small values of a negative gate accurate.
template <class Math>
struct Geglu {
  static constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;

  MEGAMOE_INLINE float operator()(float gate, float up) const {
    return gate * Math::sigmoid(gate * fmaf(gate * gate, kCubic, kLinear)) * up;
  }
};

// It is given its one value twice.
struct Relu2 {
  MEGAMOE_INLINE float operator()(float value, float) const { return value < 0 ? 0 : value * value; }
};

template <class Function>
constexpr bool kIsGated = !std::is_same_v<Function, Relu2>;

// Calls run(function).
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Math, class Run>
MEGAMOE_INLINE void with_function(const Activation& a, Run run) {
  if (__builtin_expect(a.is_plain(), true)) return run(PlainSwiglu<Math>{a.clamp});
  if (a.kind == ActivationKind::kSitu) return run(Situ<Math>{a.alpha, a.beta, a.inverse_alpha, a.inverse_beta});
  if (a.kind == ActivationKind::kSwigluStep) return run(SteppedSwiglu<Math>{a.clamp});
  if (a.kind == ActivationKind::kGeglu) return run(Geglu<Math>());
  if (a.kind == ActivationKind::kRelu2) return run(Relu2());
  run(ShiftedSwiglu<Math>{a.clamp, a.alpha, a.beta});
}

}  // namespace megamoe
