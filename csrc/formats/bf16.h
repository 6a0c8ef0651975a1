// Plain BF16 weights, [N][K]. They are not packed: the GPU's copy makes an OperandBlock of them in shared memory.
#pragma once

#include "formats/bf16_tokens.h"
#include "formats/operand_block.h"

namespace megamoe {

struct PlainBf16 : FormatDefaults {
  using Tokens = Bf16Tokens;
  static constexpr Encoding kId{6};
  static constexpr const char* kName = "bf16";
  static constexpr uint32_t kBlockBytes = OperandBlock::kBytes;
  static constexpr BlockSource kSource = BlockSource::kInPlace;
  static constexpr bool kPairsBlocks = true;
  static constexpr bool kHasLargeBlocks = true;

  static float decode(BlockRow at, float* values) {
    constexpr int kValues = kValuesPerLine<Tokens>;
    const PackedWeights& weights = at.weights;
    const size_t row = size_t(at.expert) * weights.num_rows + weights.original_row(at.row);
    const Bf16* from = reinterpret_cast<const Bf16*>(weights.blocks) + row * weights.k + at.k_block * kValues;
    for (int k = 0; k < kValues; ++k) values[k] = bf16_to_float(from[k]);
    return 1;
  }

#ifdef __CUDACC__
  using Fragment = OperandBlock::Fragment;
#endif
};

}  // namespace megamoe
