// The CPU's main loop, over the same packed weights and staged rows as the GPU's.
#pragma once

#include <vector>

#include "core/schedule.h"
#include "core/staged_layout.h"
#include "cpu/convert.h"

namespace megamoe::cpu {

// Both decoders keep K permuted.
inline void decode_weight_row(const PackedWeights& weights, int expert, int row, float* values) {
  for (int k_block = 0; k_block < weights.k_blocks(); ++k_block, values += kBlockK) {
    const uint8_t* slab = weights.slab(expert, row, k_block);
    for (int group = 0; group < kBlockK / kGroupK; ++group) {
      const auto place = SlabPlace::of(row % kSlabRows, group);
      const auto table = bits_as<uint64_t>(MagnitudeTable::at(place.offset_in(slab[place.offsets_at()])));
      uint32_t words[kGroupK / 8];
      memcpy(words, slab + place.codes_at(), sizeof(words));
      for (int i = 0; i < kGroupK; ++i) {
        const uint32_t word = words[i / 8], magnitude = word >> 4 * (i % 8) & 7, sign = word >> sign_bit(i % 8) & 1;
        values[permuted_k(group * kGroupK + i)] = kFp8Values[Fp8(table >> 8 * magnitude) | sign << 7];
      }
    }
  }
}

inline void decode_token(const StagedRows& tokens, int row, int k, float* values) {
  for (int chunk = 0; chunk < k / kChunkBytes; ++chunk) {
    const Fp8* codes = tokens.chunk(chunk / kChunksPerBlock, row, chunk % kChunksPerBlock);
    for (int i = 0; i < kChunkBytes; ++i) *values++ = kFp8Values[codes[i]];
  }
}

// A fixed order of additions, in independent lanes that the compiler can vectorize.
inline float dot(const float* a, const float* b, int k) {
  constexpr int kLanes = 16;
  float lanes[kLanes] = {}, sum = 0;
  for (int first = 0; first < k; first += kLanes)
    for (int i = 0; i < kLanes; ++i) lanes[i] += a[first + i] * b[first + i];
  for (float lane : lanes) sum += lane;
  return sum;
}

// Calls epilogue(token in the tile, first packed row, 64 outputs) for each token and slab.
template <class Epilogue>
void multiply(const PackedWeights& weights, const StagedRows& tokens, const float* bias_factors, int first_row,
              const GemmItem& item, Epilogue epilogue) {
  const int k = padded_k(weights.k), expert = item.tile.expert, first = item.first_block * kBlockRows;
  const int end = lesser(first + item.num_blocks * kBlockRows, weights.num_rows);
  std::vector<float> slab(size_t(kSlabRows) * k), token(k);
  for (int slab_row = first; slab_row < end; slab_row += kSlabRows) {
    for (int r = 0; r < kSlabRows; ++r) decode_weight_row(weights, expert, slab_row + r, &slab[r * k]);
    for (int t = 0; t < item.tile.num_rows; ++t) {
      decode_token(tokens, first_row + t, k, token.data());
      Bf16 outputs[kSlabRows];
      const float factor = weights.bias.values && bias_factors ? bias_factors[first_row + t] : 1;
      for (int r = 0; r < kSlabRows; ++r) {
        const float output = apply_scales(dot(&slab[r * k], token.data(), k), *weights.row_scale(expert, slab_row + r),
                                          tokens.scales[first_row + t]);
        const float bias = weights.bias.at(size_t(expert) * weights.num_rows + weights.original_row(slab_row + r));
        outputs[r] = to_bf16(add_bias(output, bias, factor));
      }
      epilogue(t, slab_row, outputs);
    }
  }
}

}  // namespace megamoe::cpu
