// The token types and the encodings. Outside this folder, only builds/ names an encoding.
#pragma once

#include <tuple>

#include "core/features.h"
#include "formats/bf16.h"
#include "formats/block_fp8.h"
#include "formats/int4.h"
#include "formats/int4_groups.h"
#include "formats/mxfp4.h"
#include "formats/mxfp4_bf16.h"
#include "formats/mxfp8.h"
#include "formats/mxfp8_bf16.h"
#include "formats/nvfp4.h"
#include "formats/row_fp8.h"
#include "formats/row_fp8_bf16.h"
#include "formats/transposed_bf16.h"

namespace megamoe {

using TokenTypes = std::tuple<Fp8Tokens, Bf16Tokens>;

// In the order of their ids, which packed weights carry. Add just before the last, which is never stored.
using WeightFormats = std::tuple<Mxfp4, BlockFp8, RowFp8, Mxfp8, Mxfp8Tiles, Mxfp4Bf16, PlainBf16, Int4, Int4Groups,
                                 Nvfp4, Mxfp8Bf16, RowFp8Bf16, TransposedBf16>;

constexpr int kNumEncodings = std::tuple_size_v<WeightFormats>;

// Those for which wanted(Format()) is true.
template <class Wanted>
constexpr Features encodings_where(Wanted wanted) {
  return std::apply([&](auto... each) { return ((wanted(each) ? feature_of(each.kId) : 0) | ...); }, WeightFormats());
}

template <class Tokens>
constexpr Features kEncodingsFor =
    encodings_where([]<class Format>(Format) { return std::is_same_v<typename Format::Tokens, Tokens>; });

template <BlockSource kSource>
constexpr Features kEncodingsFrom = encodings_where([]<class Format>(Format) { return Format::kSource == kSource; });

constexpr Features kPairedEncodings = encodings_where([]<class Format>(Format) { return Format::kPairsBlocks; });
constexpr Features kTransposedEncodings = encodings_where([]<class Format>(Format) { return Format::kIsTransposed; });

template <class Run>
void for_each_token_type(Run run) {
  std::apply([&](auto... each) { (run(each), ...); }, TokenTypes());
}

// Returns run(Tokens()).
template <int kRow = std::tuple_size_v<TokenTypes> - 1, class Run>
auto with_tokens([[maybe_unused]] TokenId id, Run run) {
  using Tokens = std::tuple_element_t<kRow, TokenTypes>;
  static_assert(TokenType<Tokens> && Tokens::kId == TokenId(kRow));
  if constexpr (kRow > 0)
    if (id != Tokens::kId) return with_tokens<kRow - 1>(id, run);
  return run(Tokens());
}

// Returns run(Format()). It is compiled only for the encodings among kFeatures, which must include this one.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <Features kFeatures = kAllEncodings, int kRow = kNumEncodings - 1, class Run>
MEGAMOE_INLINE constexpr auto with_format([[maybe_unused]] Encoding encoding, Run run) {
  using Format = std::tuple_element_t<kRow, WeightFormats>;
  static_assert(WeightFormat<Format> && Format::kId == Encoding(kRow) && (feature_of(Format::kId) & kAllEncodings));
  constexpr Features kOwn = feature_of(Format::kId);
  if constexpr ((kFeatures & (kOwn - 1)) == 0) {
    return run(Format());
  } else {
    if constexpr ((kFeatures & kOwn) != 0)
      if (encoding == Format::kId) return run(Format());
    return with_format<kFeatures, kRow - 1>(encoding, run);
  }
}

inline bool has_scales(TokenId id) {
  return with_tokens(id, []<class Tokens>(Tokens) { return Tokens::kHasScales; });
}

inline TokenId tokens_for(Encoding encoding) {
  return with_format(encoding, []<class Format>(Format) { return Format::Tokens::kId; });
}

template <class Team>
MEGAMOE_INLINE void pack_row_pair(const Team& team, const PackCall& call, int64_t pair) {
  const PackedWeights& packed = call.packed;
  const int expert = pair / (packed.num_rows / 2), pair_in_expert = pair % (packed.num_rows / 2);
  for (int half = 0; half < 2; ++half) {
    const int row = pair_in_expert / 8 * 16 + half * 8 + pair_in_expert % 8;
    const int source_row = packed.original_row(row) - call.first_row;
    if (source_row < 0 || source_row >= call.num_rows) return;
    with_format<kAllEncodings & ~kEncodingsFrom<BlockSource::kInPlace>>(
        packed.encoding, [&](auto format) { format.pack_row(team, call, {expert, row, source_row}); });
  }
}

}  // namespace megamoe
