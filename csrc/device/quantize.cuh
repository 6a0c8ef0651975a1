// Values to E4M3 with a scale each 32, and the activation that feeds it.
#pragma once

#include "core/activation.h"
#include "device/memory_model.cuh"
#include "formats/fp8_tokens.h"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace megamoe {

// A lane's share of a row. Lanes 2i and 2i + 1 hold the two halves of a group.
constexpr int kPieceValues = kGroupK / 2;

struct Piece {
  uint32_t codes[kPieceValues / 4];
  float scale;
};

struct FloatPiece {
  float values[kPieceValues];

  MEGAMOE_DEVICE float operator[](int i) const { return values[i]; }
};

struct Bf16Piece {
  uint4 halves[2];

  MEGAMOE_DEVICE static Bf16Piece of(const FloatPiece& values) {
    const auto pair = [&](int i) { return ptx::to_bf16_pair(values[2 * i], values[2 * i + 1]); };
    return {{{pair(0), pair(1), pair(2), pair(3)}, {pair(4), pair(5), pair(6), pair(7)}}};
  }
  MEGAMOE_DEVICE static Bf16Piece load(const Bf16* values) {
    const auto* vectors = reinterpret_cast<const uint4*>(values);
    return {{vectors[0], vectors[1]}};
  }
  MEGAMOE_DEVICE float operator[](int i) const {
    const uint4& half = halves[i / 8];
    const uint32_t words[] = {half.x, half.y, half.z, half.w};
    const float2 pair = ptx::from_bf16_pair(words[i % 8 / 2]);
    return i % 2 ? pair.y : pair.x;
  }
};

// The whole warp must call this.
template <class Values>
MEGAMOE_DEVICE Piece quantize(const Values& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) largest = fmaxf(largest, fabsf(values[i]));
  largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
  const auto scale = Fp8Scale::covering(largest);
  const float inverse = unless_infinite(largest, scale.inverse());
  Piece piece{.scale = scale.value()};
#pragma unroll
  for (int i = 0; i < kPieceValues; i += 4)
    piece.codes[i / 4] = ptx::to_fp8_quad(values[i] * inverse, values[i + 1] * inverse, values[i + 2] * inverse,
                                          values[i + 3] * inverse);
  return piece;
}

struct FastMath {
  MEGAMOE_DEVICE static float min_or_nan(float value, float limit) { return ptx::min_or_nan(value, limit); }
  MEGAMOE_DEVICE static float clip_or_nan(float value, float limit) { return ptx::clip_or_nan(value, limit); }
  MEGAMOE_DEVICE static float sigmoid(float value) {
    return ptx::approximate_reciprocal(1.0f + ptx::approximate_exp2(value * -1.44269504f));
  }
  MEGAMOE_DEVICE static float tanh(float value) { return ptx::approximate_tanh(value); }
};

// Calls run(function), with the math that the activation asks for.
template <class Run>
MEGAMOE_DEVICE void with_activation(const Activation& activation, Run run) {
  if (__builtin_expect(activation.fast_math, true)) return with_function<FastMath>(activation, run);
  with_function<ExactMath>(activation, run);
}

template <class Function>
MEGAMOE_DEVICE FloatPiece activate(Function function, const Bf16Piece& gate, const Bf16Piece& up,
                                   float routing_weight) {
  FloatPiece piece;
#pragma unroll
  for (int i = 0; i < kPieceValues; ++i) piece.values[i] = function(gate[i], up[i]) * routing_weight;
  return piece;
}

}  // namespace megamoe
