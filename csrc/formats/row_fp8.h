// FP8 by row: E4M3 codes with an FP32 scale for each row.
//
// Stored: codes [N][K], and the scales as factors.
// Packed: an OperandBlock. The row scales are those that were given.
#pragma once

#include "formats/operand_block.h"

namespace megamoe {

struct RowFp8 : FormatDefaults {
  using Tokens = Fp8Tokens;
  static constexpr Encoding kId{2};
  static constexpr const char* kName = "row_fp8";
  static constexpr uint32_t kBlockBytes = OperandBlock::kBytes;
  static constexpr int kExtraMemoryShare = 2;

  template <class Team>
  MEGAMOE_INLINE static void pack_row(const Team& team, const PackCall& call, PackedRow at) {
    if (team.lane() == 0) *call.packed.row_scale(at.expert, at.row) = call.factor(at);
    OperandBlock::pack_fp8<RowFp8>(team, call, at);
  }

  static float decode(BlockRow at, float* values) {
    OperandBlock::decode_fp8(at.block<RowFp8>(), at.row_in_block(), values);
    return 1;
  }

#ifdef __CUDACC__
  using Fragment = OperandBlock::Fragment;
#endif
};

}  // namespace megamoe
