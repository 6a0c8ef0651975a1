// The part of the gate GEMM that a block takes.
#pragma once

#include "router/call.h"

namespace megamoe::router {

struct TileOrigin {
  int expert, token, k;
  int num_stages;

  MEGAMOE_DEVICE static TileOrigin of_block(const Call& call, int tile_experts, int tile_tokens) {
    const int tiles_across = ceil_div(call.sizes.num_experts, tile_experts), k = blockIdx.y * call.part_k;
    return {int(blockIdx.x % tiles_across * tile_experts), int(blockIdx.x / tiles_across * tile_tokens), k,
            lesser(call.sizes.hidden - k, call.part_k) / kStageK};
  }
};

}  // namespace megamoe::router
