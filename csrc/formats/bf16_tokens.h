// Tokens in BF16, as they are.
#pragma once

#include "core/arithmetic.h"
#include "core/staged_layout.h"

namespace megamoe {

struct Bf16Tokens {
  using Code = Bf16;
  static constexpr TokenId kId{1};
  static constexpr const char* kName = "bf16";
  static constexpr bool kHasScales = false;

  MEGAMOE_INLINE static constexpr int position(int k) { return k; }
  static float decode(Code code) { return bf16_to_float(code); }
};

}  // namespace megamoe
