// The CPU's main loop, over the same packed weights and staged rows as the GPU's.
#pragma once

#include <algorithm>
#include <vector>

#include "core/schedule.h"
#include "core/staged_layout.h"
#include "cpu/convert.h"
#include "formats/table.h"

namespace megamoe::cpu {

// The decoders keep K in the tokens' order.
template <class Tokens>
void decode_token(const StagedRows& tokens, int row, int k_blocks, float* values) {
  for (int chunk = 0; chunk < k_blocks * kChunksPerBlock; ++chunk) {
    typename Tokens::Code codes[kChunkBytes / sizeof(typename Tokens::Code)];
    memcpy(codes, tokens.chunk(chunk / kChunksPerBlock, row, chunk % kChunksPerBlock), kChunkBytes);
    values = std::ranges::transform(codes, values, Tokens::decode).out;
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
template <class Format>
class DecodedSlab {
  static constexpr int kValues = kValuesPerLine<typename Format::Tokens>;

 public:
  DecodedSlab(const PackedWeights& weights, int expert, int first_row)
      : k_blocks_(lines_in<typename Format::Tokens>(weights.k)),
        values_(size_t(kSlabRows) * k_blocks_ * kValues),
        scales_(kSlabRows * k_blocks_) {
    for (int r = 0, at = 0; r < kSlabRows; ++r)
      for (int b = 0; b < k_blocks_; ++b, ++at)
        scales_[at] = Format::decode({weights, expert, first_row + r, b}, &values_[at * kValues]);
  }

  float times(int r, const float* token) const {
    const float* row = &values_[r * k_blocks_ * kValues];
    if (Format::kScaling != Scaling::kEachBlock) return dot(row, token, k_blocks_ * kValues);
    float sum = 0;
    for (int b = 0; b < k_blocks_; ++b)
      sum = add_k_block(sum, dot(row + b * kValues, token + b * kValues, kValues), scales_[r * k_blocks_ + b]);
    return sum;
  }

 private:
  int k_blocks_;
  std::vector<float> values_, scales_;
};

template <class Format, class Epilogue>
void multiply_in(const PackedWeights& weights, const StagedRows& tokens, const float* bias_factors, int first_row,
                 int expert, const GemmItem& item, Epilogue epilogue) {
  using Tokens = typename Format::Tokens;
  const int k_blocks = lines_in<Tokens>(weights.k), first = item.first_block * kBlockRows;
  const int end = lesser(first + item.num_blocks * kBlockRows, weights.num_rows);
  std::vector<float> token(k_blocks * kValuesPerLine<Tokens>);
  for (int slab_row = first; slab_row < end; slab_row += kSlabRows) {
    const DecodedSlab<Format> slab(weights, expert, slab_row);
    for (int t = 0; t < item.tile.num_rows; ++t) {
      decode_token<Tokens>(tokens, first_row + t, k_blocks, token.data());
      Bf16 outputs[kSlabRows];
      const float factor = weights.bias.values && bias_factors ? bias_factors[first_row + t] : 1;
      for (int r = 0; r < kSlabRows; ++r) {
        const float row_scale = Format::kSource == BlockSource::kInPlace ? 1 : *weights.row_scale(expert, slab_row + r);
        const float output =
            apply_scales(slab.times(r, token.data()), row_scale, Tokens::kHasScales ? tokens.scales[first_row + t] : 1);
        const float bias = weights.bias.at(size_t(expert) * weights.num_rows + weights.original_row(slab_row + r));
        outputs[r] = to_bf16(add_bias(output, bias, factor));
      }
      epilogue(t, slab_row, outputs);
    }
  }
}

// Calls epilogue(token in the tile, first packed row, 64 outputs) for each token and slab.
template <class Epilogue>
void multiply(const PackedWeights& weights, const StagedRows& tokens, const float* bias_factors, int first_row,
              int expert, const GemmItem& item, Epilogue epilogue) {
  with_format(weights.encoding, [&]<class Format>(Format) {
    multiply_in<Format>(weights, tokens, bias_factors, first_row, expert, item, epilogue);
  });
}

}  // namespace megamoe::cpu
