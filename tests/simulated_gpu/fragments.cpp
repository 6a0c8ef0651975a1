// How the GPU expands packed weights for BF16 tokens, compiled for the CPU. tests/test_fragments.py calls it.
#include "instructions.h"

struct alignas(8) uint2 {
  uint32_t x, y;
};

namespace {

template <class Function>
uint32_t on_each_half(Function function) {
  return function(0) | uint32_t(function(16)) << 16;
}

}  // namespace

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return on_each_half([&](int shift) { return std::max<uint16_t>(a >> shift, b >> shift); });
}

namespace megamoe::ptx {

// FP32 holds the result exactly for every operand that an encoding gives it, so this too rounds once.
inline uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return on_each_half([&](int shift) {
    return to_bf16(std::fma(bf16_to_float(a >> shift), bf16_to_float(b >> shift), bf16_to_float(c >> shift)));
  });
}
inline uint32_t multiply_pairs(uint32_t a, uint32_t b) { return multiply_add_pairs(a, b, 0x80008000); }
inline uint32_t subtract_pairs(uint32_t a, uint32_t b) { return multiply_add_pairs(b, 0xBF80BF80, a); }
inline uint32_t twice(uint32_t pair, int index) { return (pair >> 16 * index & 0xFFFF) * 0x10001; }
inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) { return (value & mask) | bits; }

}  // namespace megamoe::ptx

#define __CUDACC__  // for the encodings' fragments
#include "formats/int4.h"
#include "formats/mxfp4_bf16.h"
#include "formats/mxfp8_bf16.h"
#include "formats/nvfp4.h"
#include "formats/row_fp8_bf16.h"

using namespace megamoe;

// Puts each thread's registers where the PTX manual's figure of wgmma's A operand has them.
template <class Format>
static void expand(char* block, uint32_t (&pairs)[kBlockRows][NibbleBlock::kK / 2]) {
  simulated::gpu.shared = block, simulated::gpu.shared_bytes = Format::kBlockBytes;
  for (int slab = 0; slab < kSlabsPerBlock; ++slab)
    for (int thread = 0; thread < kSlabThreads; ++thread)
      for (int step = 0; step < kSteps; ++step) {
        uint32_t a[4];
        Format::Fragment::load(0, slab, thread).expand(step, a);
        for (int i = 0; i < 4; ++i)
          pairs[slab * 64 + thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8][step * 8 + i / 2 * 4 + thread % 4] = a[i];
      }
}

extern "C" void expand_block(int encoding, char* block, uint32_t (&pairs)[kBlockRows][NibbleBlock::kK / 2]) {
  [&]<class... Format>(Format...) {
    ((Format::kId == Encoding(encoding) ? expand<Format>(block, pairs) : void()), ...);
  }(Int4(), Nvfp4(), Mxfp4Bf16(), Mxfp8Bf16(), RowFp8Bf16());
}
