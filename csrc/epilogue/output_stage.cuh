// Where a task's outputs pass through shared memory. Epilogues read them there, and so do not depend on the tile's
// width.
#pragma once

#include "core/weight_layout.h"
#include "device/memory_model.cuh"
#include "ptx/copy.cuh"

namespace megamoe::epilogue {

// A task's last stage brings its scales and biases, and gives the epilogue room to transpose the sums.
struct OutputStage {
  static_assert(kLineBytes == kSlabRows * sizeof(Bf16), "a token's outputs from one slab are a line");
  int width, num_blocks;

  MEGAMOE_INLINE constexpr uint32_t slab_at(int slab) const { return slab * width * kLineBytes; }
  MEGAMOE_INLINE constexpr uint32_t token_scales_at() const { return slab_at(num_blocks * kSlabsPerBlock); }
  MEGAMOE_INLINE constexpr uint32_t tags_at() const { return token_scales_at() + width * 4; }
  MEGAMOE_INLINE constexpr uint32_t row_scales_at() const { return tags_at() + width * 4; }
  // As they lie in memory: the task's gates, and then its ups.
  MEGAMOE_INLINE constexpr uint32_t biases_at() const { return row_scales_at() + num_blocks * kBlockRows * 4; }
  MEGAMOE_INLINE constexpr uint32_t bias_factors_at() const { return biases_at() + num_blocks * kBlockRows * 4; }
  MEGAMOE_INLINE constexpr uint32_t size() const { return round_up(bias_factors_at() + width * 4, kStageAlignment); }
};

// A line of 64 outputs for each token. With no tokens, an epilogue runs through its code once and stores nothing.
struct OutputSlab {
  static constexpr int kChunkValues = kChunkBytes / sizeof(Bf16);
  static constexpr int kLineChunks = kChunksPerBlock;

  uint32_t lines;
  uint32_t tags;
  int first_weight_row;  // in packed order
  int num_tokens;
  int thread;

  MEGAMOE_DEVICE static uint32_t chunk_at(int token, int chunk) {
    return token * kLineBytes + swizzled_chunk(token, chunk);
  }
  MEGAMOE_DEVICE uint4 chunk(int token, int index) const {
    return ptx::load_shared<uint4>(lines + chunk_at(token, index));
  }
  template <class Tag>
  MEGAMOE_DEVICE Tag tag(int token) const {
    return token < num_tokens ? ptx::load_shared<Tag>(tags + token * sizeof(Tag)) : Tag{};
  }
};

}  // namespace megamoe::epilogue
