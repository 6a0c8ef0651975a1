// A task, and the stages in which its operands reach shared memory.
#pragma once

#include "epilogue/output_stage.cuh"
#include "gemm/block.cuh"

namespace megamoe::gemm {

using epilogue::OutputStage;

// A K stage holds the tile's tokens for `depth` K blocks, then each row of weight blocks for the same, with any window
// of its groups. Narrow tiles get deep stages, because one thread issues every copy and could not keep up with small
// ones.
struct KStage {
  static constexpr uint32_t kMostBytes = 52 * 1024, kMostBytesOfLargeBlocks = 49 * 1024;
  int width, num_blocks;
  BlockTraits traits;
  uint32_t most_bytes = kMostBytes;  // unless one K block takes more

  MEGAMOE_INLINE constexpr uint32_t token_bytes() const { return width * kLineBytes; }
  MEGAMOE_INLINE constexpr uint32_t bytes_before(int block) const {
    return token_bytes() + block * (traits.weight_bytes + traits.window_bytes);
  }
  MEGAMOE_INLINE constexpr uint32_t depth() const {
    const uint32_t bytes = bytes_before(num_blocks);
    const uint32_t most = lesser(most_bytes, traits.has_small_blocks() ? +kMostBytes : +kMostBytesOfLargeBlocks);
    if (traits.most_depth >= 8 && 8 * bytes <= most) return 8;
    if (4 * bytes <= most) return 4;
    return traits.has_small_blocks() && 3 * bytes <= most ? 3 : 2 * bytes <= most ? 2 : 1;
  }
  MEGAMOE_INLINE constexpr uint32_t block_at(int block) const { return depth() * bytes_before(block); }
  MEGAMOE_INLINE constexpr uint32_t window_at(int block) const {
    return block_at(block) + depth() * traits.weight_bytes;
  }
  MEGAMOE_INLINE constexpr uint32_t size() const { return round_up(block_at(num_blocks), kStageAlignment); }
};

// What one GEMM reads.
struct Operands {
  const PackedWeights& weights;
  const TensorMap& map;
  StagedRows tokens;
  const void* tags;           // a word for each staged row that the epilogue wants, or null
  const float* bias_factors;  // for each staged row, or null for ones
};

// One or two weight blocks times one tile, over all of K.
struct alignas(16) Task {
  Layer layer;
  int tile;
  int expert;
  int first_row;  // in the staged operand
  int num_rows;   // zero ends the stream of tasks
  int first_block;
  int num_blocks;
  int k_blocks;
  bool weights_read_once;
  uint8_t memory_share;  // deep stages in flight
  Encoding encoding;
  bool is_shared;

  template <class Build>
  MEGAMOE_DEVICE int width() const {
    return Build::traits(encoding).tile_width(num_rows);
  }
  // Of a word for each row, with the padding.
  MEGAMOE_DEVICE uint32_t word_bytes() const { return round_up<uint32_t>(num_rows, kRowAlignment) * 4; }
  MEGAMOE_DEVICE uint32_t weight_rows(const PackedWeights& weights) const {
    return lesser(num_blocks * kBlockRows, weights.num_rows - first_block * kBlockRows);
  }
  template <class Build>
  MEGAMOE_DEVICE KStage k_stage() const {
    return {width<Build>(), num_blocks, Build::traits(encoding), Build::MainLoop::kMostStageBytes};
  }
  template <class Build>
  MEGAMOE_DEVICE OutputStage output_stage() const {
    return {width<Build>(), num_blocks};
  }

  // A block's first task stores nothing: it brings code into L2 while the real operands are on their way.
  // It runs the epilogue, after one stage of the main loop that `num_rows` and `k_blocks` would take, if there are
  // rows.
  template <class Build>
  MEGAMOE_DEVICE static Task code_prefetch(Layer layer, int num_rows = 0, int k_blocks = 0,
                                           Encoding encoding = Build::kFirstEncoding) {
    const BlockTraits traits = Build::traits(encoding);
    const uint32_t depth = KStage{traits.tile_width(num_rows), 1, traits}.depth();
    k_blocks = num_rows > 0 ? ((k_blocks - 1) & (depth - 1)) + 1 : 0;  // no more than `depth`
    return {
        .layer = layer, .num_rows = greater(num_rows, 1), .num_blocks = 1, .k_blocks = k_blocks, .encoding = encoding};
  }
};

}  // namespace megamoe::gemm
