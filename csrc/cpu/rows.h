// Quantizing, activating, staging and summing one row.
#pragma once

#include <algorithm>
#include <array>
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

using GroupValues = std::array<float, kGroupK>;

inline GroupValues activate(const Bf16* gate, const Bf16* up, float routing_weight, Activation activation) {
  GroupValues values;
  with_function<ExactMath>(activation, [&](auto function) {
    for (int i = 0; i < kGroupK; ++i)
      values[i] = function(bf16_to_float(gate[i]), bf16_to_float(up[i])) * routing_weight;
  });
  return values;
}

inline Group quantize(const GroupValues& values) {
  return quantize([&](int i) { return values[i]; });
}

// Rounds one group of a row to BF16.
inline void store_group(const GroupValues& values, const StagedRows& rows, int row, int group) {
  Bf16 rounded[kGroupK];
  std::ranges::transform(values, rounded, to_bf16);
  constexpr int kChunks = sizeof(rounded) / kChunkBytes;
  for (int i = 0, chunk = group * kChunks; i < kChunks; ++i, ++chunk)
    memcpy(rows.chunk(chunk / kChunksPerBlock, row, chunk % kChunksPerBlock), rounded + i * kGroupK / kChunks,
           kChunkBytes);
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

// Writes a token as an outbox has it, and returns its scale.
template <class Tokens>
float stage_as(const TokenRows& rows, int index, uint8_t* to) {
  if constexpr (Tokens::kHasScales) return restage(read_row(rows, index, rows.k), to);
  memcpy(to, static_cast<const std::byte*>(rows.values) + size_t(index) * rows.row_bytes(), rows.row_bytes());
  return 1;
}

template <class Tokens>
void store_staged(const uint8_t* codes, float scale, int k, const StagedRows& rows, int row) {
  for (int chunk = 0; chunk < lines_in<Tokens>(k) * kChunksPerBlock; ++chunk)
    memcpy(rows.chunk(chunk / kChunksPerBlock, row, chunk % kChunksPerBlock), codes + chunk * kChunkBytes, kChunkBytes);
  if (Tokens::kHasScales) rows.scales[row] = scale;
}

inline void stage(const GroupedRow& groups, const StagedRows& rows, int row) {
  std::vector<Fp8> permuted(padded_k(groups.size() * kGroupK));
  const float scale = restage(groups, permuted.data());
  store_staged<Fp8Tokens>(permuted.data(), scale, permuted.size(), rows, row);
}

// Adds result_of(choice), which is null for an unused slot, and then the shared expert's row, if there are any.
template <class ResultOf>
void sum_token(const Shape& shape, int token, bool is_healthy, SharedRows shared, Bf16* y, ResultOf result_of) {
  std::vector<float> sums(shape.hidden, is_healthy ? 0 : NAN);
  auto add = [&](const Bf16* row, float gate) {
    for (int h = 0; row && is_healthy && h < shape.hidden; ++h)
      sums[h] = add_result(sums[h], bf16_to_float(row[h]), gate);
  };
  for (int choice = 0; choice < shape.topk; ++choice) add(result_of(choice), 1);
  if (shared.rows) add(shared.rows + size_t(token) * shape.hidden, shared.gate(token));
  std::ranges::transform(sums, y + size_t(token) * shape.hidden, to_bf16);
}

}  // namespace megamoe::cpu
