// The helper warp that draws GEMM items, and issues every bulk copy.
#pragma once

#include "gemm/loader.cuh"
#include "kernels/fused/block.cuh"

namespace megamoe::kernels::fused {

template <class Build>
struct ItemSource {
  const Block<Build>& block;
  uint32_t ticket;

  MEGAMOE_DEVICE void draw() { ticket = block.protocol().draw(Queue::kGemms); }

  MEGAMOE_DEVICE void post_next(gemm::Loader<Build>& loader) const {
    const Schedule& schedule = block.schedule();
    const auto [layer, item] = ticket < schedule.num_items ? schedule.item(block.tables().tiles(), ticket)
                                                           : FusedItem{.gemm = gemm::end_of_items()};
    loader.post(layer, item, block.tables().tiles(), block.call.weights(layer, block.is_shared(item.tile)),
                schedule.ring_row(item.tile),
                schedule.memory_share(ticket, block.rank.num_workers) + Build::LastFormat::kExtraMemoryShare);
  }

  MEGAMOE_DEVICE gemm::Operands operands(const gemm::Task& task) const {
    const Inbox inbox = block.inbox();
    const bool is_shared = Build::has(kSharedExpert) && task.is_shared;
    if (task.layer == Layer::kUp)
      return {.weights = block.call.weights(Layer::kUp, is_shared),
              .map = block.call.maps[is_shared][int(Layer::kUp)],
              .tokens = inbox.tokens,
              .tags = inbox.routing_weights};
    return {.weights = block.call.weights(Layer::kDown, is_shared),
            .map = block.call.maps[is_shared][int(Layer::kDown)],
            .tokens = block.rank.ring_staged_activations(inbox.tokens.capacity),
            .tags = inbox.homes,
            .bias_factors = inbox.routing_weights};
  }

  template <class Meanwhile>
  MEGAMOE_DEVICE void await_tokens(const gemm::Task& task, Meanwhile meanwhile) const {
    block.record(Activity::kAwaitTokens, task.tile);
    const int up_blocks = block.schedule().up_of(Build::has(kSharedExpert) && task.is_shared).row_blocks;
    block.protocol().template await_operand<typename Build::Tokens>(task.layer, task.tile, task.num_rows, up_blocks,
                                                                    meanwhile);
    block.record(Activity::kLoad, task.tile);
  }
};

// Blocks prefetch different parts, because each can fetch only about 2 KB of cold code a microsecond.
template <class Build>
MEGAMOE_DEVICE gemm::Task code_prefetch(const Block<Build>& block) {
  const uint32_t worker = block.ticket(Queue::kWorkers);
  const bool is_free = worker >= block.num_head_pullers();
  // Half of the free blocks take a main loop: for either width and either GEMM, its last stage or a whole one.
  if (Build::MainLoop::kPrefetchesCode && is_free && worker & 2) {
    const PackedWeights& weights =
        block.call.weights(Layer(worker / 4 % 2), Build::has(kSharedExpert) && block.call.has_shared() && worker & 16);
    int num_rows = block.call.estimate.tile_rows[worker & 1];
    if constexpr (Build::kTileRows < kMaxTileRows) num_rows = lesser(num_rows, int(Build::kTileRows));
    return gemm::Task::code_prefetch<Build>(Layer::kDown, num_rows,
                                            worker & 8 ? 0 : lines_in<typename Build::Tokens>(weights.k),
                                            Build::known(weights.encoding));
  }
  // SwiGLU is long, and in a light call would keep a puller from its first GEMM.
  const bool activates = worker % 4 == 0 && (is_free || !block.call.estimate.is_light);
  return gemm::Task::code_prefetch<Build>(activates ? Layer::kUp : Layer::kDown);
}

template <class Build>
MEGAMOE_DEVICE void prefetch_tensor_maps(const FusedCall& call) {
  if constexpr (Build::template kReads<BlockSource::kInPlace>) {
#pragma unroll 1
    for (int i = 0; i < (call.has_shared() ? 4 : 2); ++i)
      if (Build::traits(call.weights(Layer(i % 2), i / 2).encoding).source == BlockSource::kInPlace)
        ptx::prefetch_tensor_map(&call.maps[i / 2][i % 2]);
  }
}

template <class Build>
MEGAMOE_DEVICE void prefetch_code_and_maps(const Block<Build>& block) {
  if (WarpTeam().lane() == 0) {
    block.pipeline.post_code_prefetch(code_prefetch(block));
    prefetch_tensor_maps<Build>(block.call);
  }
  __syncwarp();
}

template <class Build>
MEGAMOE_DEVICE void load_operands(const Block<Build>& block) {
  if (WarpTeam().lane() != 0) return;
  ItemSource<Build> source{block, block.ticket(Queue::kGemms)};
  gemm::Loader<Build> loader(block.pipeline);
  block.record(Activity::kPlan);
  loader.run(source);
  block.record(Activity::kNone);
}

}  // namespace megamoe::kernels::fused
