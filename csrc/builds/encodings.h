// The encodings that builds name.
#pragma once

#include "formats/table.h"

namespace megamoe::kernels {

constexpr Features kMxfp4 = feature_of(Mxfp4::kId), kBlockFp8 = feature_of(BlockFp8::kId),
                   kRowFp8 = feature_of(RowFp8::kId), kMxfp8 = feature_of(Mxfp8::kId);
constexpr Features kBf16 = feature_of(PlainBf16::kId), kInt4 = feature_of(Int4::kId), kNvfp4 = feature_of(Nvfp4::kId),
                   kMxfp4Bf16 = feature_of(Mxfp4Bf16::kId), kMxfp8Bf16 = feature_of(Mxfp8Bf16::kId),
                   kRowFp8Bf16 = feature_of(RowFp8Bf16::kId);
constexpr Features kTransposedBf16 = feature_of(TransposedBf16::kId);
constexpr Features kAnyForFp8 = kEncodingsFor<Fp8Tokens>, kAnyForBf16 = kEncodingsFor<Bf16Tokens> & ~kTransposedBf16;

}  // namespace megamoe::kernels
