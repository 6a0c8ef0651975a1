// A warp's share of the gate as operands of mma.sync: 16 experts, times 16 values of K.
// In a stage, the gate is kLinesPerRow runs of swizzled lines, each with one line for every expert of the tile.
#pragma once

#include "ptx/copy.cuh"
#include "router/call.h"

namespace megamoe::router {

constexpr int kStepK = 16, kStepExperts = 16, kStepTokens = 8;

MEGAMOE_DEVICE uint32_t chunk_address(uint32_t lines, int line, int chunk) {
  return lines + line * kLineBytes + swizzled_chunk(line, chunk);
}

template <class Value>
struct GateFragment;

template <>
struct GateFragment<Bf16> {
  static constexpr int kLinesPerRow = 1, kTerms = 1;
  uint32_t terms[kTerms][4];

  MEGAMOE_DEVICE GateFragment(uint32_t lines, int /*tile_experts*/, int first_expert, int step, int lane) {
    ptx::load_matrices(chunk_address(lines, first_expert + lane % 16, 2 * step + lane / 16), terms[0]);
  }
};

// The 24 bits of an FP32 value are those of three BF16 values, which add up to it exactly.
template <>
struct GateFragment<float> {
  static constexpr int kLinesPerRow = 2, kTerms = 3;
  uint32_t terms[kTerms][4];

  MEGAMOE_DEVICE GateFragment(uint32_t lines, int tile_experts, int first_expert, int step, int lane) {
    constexpr uint32_t kBf16Bits = 0xFFFF0000;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = (step * kStepK + i / 2 * 8 + lane % 4 * 2) * sizeof(float);
      const int line = byte / kLineBytes * tile_experts + first_expert + i % 2 * 8 + lane / 4;
      auto rest =
          ptx::load_shared<float2>(chunk_address(lines, line, byte % kLineBytes / kChunkBytes) + byte % kChunkBytes);
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
        const uint32_t low = bits_as<uint32_t>(rest.x) & kBf16Bits, high = bits_as<uint32_t>(rest.y) & kBf16Bits;
        terms[term][i] = low >> 16 | high;
        rest = {rest.x - bits_as<float>(low), rest.y - bits_as<float>(high)};
      }
    }
  }
};

}  // namespace megamoe::router
