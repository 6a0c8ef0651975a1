// E4M3 in software, rounding as the GPU's instruction does: to nearest, ties to even.
#pragma once

#include <cmath>

#include "formats/fp8_tokens.h"

namespace megamoe::cpu {

// Saturates at 448.
inline Fp8 to_fp8(float value) {
  if (std::isnan(value)) return 0x7F;
  const Fp8 sign = std::signbit(value) ? 0x80 : 0;
  const float magnitude = lesser(std::fabs(value), 448.0f);
  if (magnitude < 0x1p-6f) return sign | Fp8(std::nearbyint(magnitude * 0x1p9f));
  const auto bits = bits_as<uint32_t>(magnitude);
  return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}

}  // namespace megamoe::cpu
