// Quantizing, activating, staging and summing one row.
#pragma once

#include <algorithm>
#include <vector>

#include "core/calls.h"
#include "cpu/convert.h"

namespace megamoe::cpu {

struct Group {
  Fp8 codes[kGroupK];
  float scale;
};

using GroupedRow = std::vector<Group>;

template <class ValueAt>
Group quantize(ValueAt value_at) {
  float values[kGroupK], largest = 0;
  for (int i = 0; i < kGroupK; ++i) largest = std::fmax(largest, std::fabs(values[i] = value_at(i)));
  const auto scale = Fp8Scale::covering(largest);
  Group group{{}, scale.value()};
  for (int i = 0; i < kGroupK; ++i) group.codes[i] = to_fp8(values[i] * unless_infinite(largest, scale.inverse()));
  return group;
}

inline Group activate(const Bf16* gate, const Bf16* up, float routing_weight, Activation activation) {
  Group group;
  with_function<ExactMath>(activation, [&](auto function) {
    group = quantize([&](int i) { return function(bf16_to_float(gate[i]), bf16_to_float(up[i])) * routing_weight; });
  });
  return group;
}

// Its first k values.
inline GroupedRow read_row(const TokenRows& rows, int index, int k) {
  GroupedRow row(k / kGroupK);
  for (int group = 0; group < k / kGroupK; ++group) {
    const size_t at = size_t(index) * rows.k + group * kGroupK;
    if (rows.format == TokenFormat::kBf16) {
      row[group] = quantize([&](int i) { return bf16_to_float(static_cast<const Bf16*>(rows.values)[at + i]); });
    } else {
      memcpy(row[group].codes, static_cast<const Fp8*>(rows.values) + at, kGroupK);
      row[group].scale = rows.group_scale(index, group);
    }
  }
  return row;
}

// Writes the row under one scale, with K padded and permuted, and returns that scale.
inline float restage(const GroupedRow& row, Fp8* permuted) {
  float largest = 0;
  for (const Group& group : row)
    for (Fp8 code : group.codes) largest = std::fmax(largest, std::fabs(kFp8Values[code] * group.scale));
  const auto scale = Fp8Scale::covering(largest);
  int k = 0;
  for (const Group& group : row) {
    const float factor = restaging_factor(group.scale, scale);
    for (Fp8 code : group.codes) {
      permuted[k / kBlockK * kBlockK + Fp8Tokens::position(k % kBlockK)] = to_fp8(kFp8Values[code] * factor);
      ++k;
    }
  }
  for (; k % kBlockK != 0; ++k) permuted[k / kBlockK * kBlockK + Fp8Tokens::position(k % kBlockK)] = 0;
  return scale.value();
}

inline void store_staged(const Fp8* permuted, int k, const StagedRows& rows, int row) {
  for (int chunk = 0; chunk < padded_k(k) / kChunkBytes; ++chunk)
    memcpy(rows.chunk(chunk / kChunksPerBlock, row, chunk % kChunksPerBlock), permuted + chunk * kChunkBytes,
           kChunkBytes);
}

inline void stage(const GroupedRow& groups, const StagedRows& rows, int row) {
  std::vector<Fp8> permuted(padded_k(groups.size() * kGroupK));
  rows.scales[row] = restage(groups, permuted.data());
  store_staged(permuted.data(), permuted.size(), rows, row);
}

// Adds result_of(choice), which is null for an unused slot, and then the shared expert's row, if there are any.
template <class ResultOf>
void sum_token(const Shape& shape, int token, bool is_healthy, const Bf16* shared_rows, Bf16* y, ResultOf result_of) {
  std::vector<float> sums(shape.hidden, is_healthy ? 0 : NAN);
  auto add = [&](const Bf16* row) {
    for (int h = 0; row && is_healthy && h < shape.hidden; ++h) sums[h] += bf16_to_float(row[h]);
  };
  for (int choice = 0; choice < shape.topk; ++choice) add(result_of(choice));
  if (shared_rows) add(shared_rows + size_t(token) * shape.hidden);
  std::ranges::transform(sums, y + size_t(token) * shape.hidden, to_bf16);
}

}  // namespace megamoe::cpu
