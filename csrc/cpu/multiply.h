// The CPU's main loop, over the same packed weights and staged rows as the GPU's.
#pragma once

#include <vector>

#include "core/schedule.h"
#include "core/staged_layout.h"
#include "cpu/convert.h"

namespace megamoe::cpu {

// The decoders keep K permuted.
inline void decode_mxfp4_row(const PackedWeights& weights, int expert, int row, float* values) {
  for (int k_block = 0; k_block < weights.k_blocks(); ++k_block, values += kBlockK) {
    const uint8_t* slab = weights.mxfp4_slab(expert, row, k_block);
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

// Also gives the scale of each K block.
inline void decode_block_fp8_row(const PackedWeights& weights, int expert, int row, float* values, float* scales) {
  for (int k_block = 0; k_block < weights.k_blocks(); ++k_block) {
    const uint8_t* block = weights.block(expert, row / kBlockRows, k_block);
    memcpy(scales + k_block, block + Fp8Block::scale_at(row % kBlockRows), sizeof(float));
    for (int k = 0; k < kBlockK; ++k)
      *values++ = kFp8Values[block[Fp8Block::chunk_at(row % kBlockRows, k / kChunkBytes) + k % kChunkBytes]];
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

// 64 rows of an expert, over all of K.
class DecodedSlab {
 public:
  DecodedSlab(const PackedWeights& weights, int expert, int first_row)
      : k_blocks_(weights.k_blocks()),
        values_(size_t(kSlabRows) * k_blocks_ * kBlockK),
        scales_(weights.encoding == Encoding::kBlockFp8 ? kSlabRows * k_blocks_ : 0) {
    for (int r = 0; r < kSlabRows; ++r) {
      float* row = &values_[r * k_blocks_ * kBlockK];
      if (scales_.empty()) {
        decode_mxfp4_row(weights, expert, first_row + r, row);
      } else {
        decode_block_fp8_row(weights, expert, first_row + r, row, &scales_[r * k_blocks_]);
      }
    }
  }

  float times(int r, const float* token) const {
    const float* row = &values_[r * k_blocks_ * kBlockK];
    if (scales_.empty()) return dot(row, token, k_blocks_ * kBlockK);
    float sum = 0;
    for (int b = 0; b < k_blocks_; ++b)
      sum = add_k_block(sum, dot(row + b * kBlockK, token + b * kBlockK, kBlockK), scales_[r * k_blocks_ + b]);
    return sum;
  }

 private:
  int k_blocks_;
  std::vector<float> values_, scales_;
};

// Calls epilogue(token in the tile, first packed row, 64 outputs) for each token and slab.
template <class Epilogue>
void multiply(const PackedWeights& weights, const StagedRows& tokens, const float* bias_factors, int first_row,
              int expert, const GemmItem& item, Epilogue epilogue) {
  const int k = padded_k(weights.k), first = item.first_block * kBlockRows;
  const int end = lesser(first + item.num_blocks * kBlockRows, weights.num_rows);
  std::vector<float> token(k);
  for (int slab_row = first; slab_row < end; slab_row += kSlabRows) {
    const DecodedSlab slab(weights, expert, slab_row);
    for (int t = 0; t < item.tile.num_rows; ++t) {
      decode_token(tokens, first_row + t, k, token.data());
      Bf16 outputs[kSlabRows];
      const float factor = weights.bias.values && bias_factors ? bias_factors[first_row + t] : 1;
      for (int r = 0; r < kSlabRows; ++r) {
        const float output = apply_scales(slab.times(r, token.data()), *weights.row_scale(expert, slab_row + r),
                                          tokens.scales[first_row + t]);
        const float bias = weights.bias.at(size_t(expert) * weights.num_rows + weights.original_row(slab_row + r));
        outputs[r] = to_bf16(add_bias(output, bias, factor));
      }
      epilogue(t, slab_row, outputs);
    }
  }
}

}  // namespace megamoe::cpu
