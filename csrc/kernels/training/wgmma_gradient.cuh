// The weight gradient on wgmma. Blocks take the tiles in turn, and sum all of a tile's rows themselves, in order.
// One warpgroup gathers rows into stages. Each of the others multiplies one line of the outputs by all the inputs.
#pragma once

#include "gemm/fixed_ring.cuh"
#include "kernels/training/gradient_tile.h"
#include "ptx/async_copy.cuh"
#include "ptx/convert.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::training {

class WgmmaGradient {
  static constexpr int kStages = 4, kStageRows = 64, kStepRows = 16;
  static constexpr int kMathThreads = GradientTile::kOutputLines * kWarpgroupThreads;
  static constexpr uint32_t kPartBytes = kStageRows * kLineBytes;  // one line of each row
  static constexpr uint32_t kStageBytes = (GradientTile::kOutputLines + GradientTile::kInputLines) * kPartBytes;
  static constexpr uint32_t kOutboxBytes = 16 * kLineBytes;  // of a warp

  using Ring = gemm::FixedRing<kStages, kStageBytes>;

 public:
  static constexpr int kThreads = kMathThreads + kWarpgroupThreads;
  static constexpr uint32_t kSharedBytes = Ring::kSharedBytes + kMathThreads / kWarpThreads * kOutboxBytes;

  MEGAMOE_DEVICE WgmmaGradient(const WeightGradientCall& call, uint32_t memory) : call_(call), ring_(memory) {}

  MEGAMOE_DEVICE void run() {
    if (threadIdx.x == 0) ring_.init(kWarpgroupThreads, kMathThreads);
    __syncthreads();
    if (warp_index() < kMathThreads / kWarpThreads) {
      for_each_tile([&](const GradientTile& tile) { multiply(tile); });
    } else {
      for_each_tile([&](const GradientTile& tile) { gather(tile); });
      ptx::commit_copies();
      ptx::await_copies<0>();
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpgroupThreads / kChunksPerBlock, kPasses = kStageRows / kRowsAtOnce;
  using Sums = float[GradientTile::kInputLines * kLineValues / 2];

  MEGAMOE_DEVICE uint32_t stage() const { return ring_.stage(count_); }

  template <class Run>
  MEGAMOE_DEVICE void for_each_tile(Run run) const {
    const int64_t per_expert = GradientTile::count(call_);
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < per_expert * call_.experts.num_experts; index += gridDim.x)
      run(GradientTile(call_, index / per_expert, index % per_expert));
  }

  MEGAMOE_DEVICE void gather(const GradientTile& tile) {
    const int own_row = threadIdx.x % kWarpgroupThreads / kChunksPerBlock, chunk = threadIdx.x % kChunksPerBlock;
    GradientTile::Places places[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) places[pass] = tile.places(pass * kRowsAtOnce + own_row);
#pragma unroll 1
    for (int first = 0; first < tile.num_rows; first += kStageRows, ++count_) {
      ring_.await_room(count_);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRowsAtOnce + own_row;
        const uint32_t to = stage() + row * kLineBytes + swizzled_chunk(row, chunk);
        tile.for_each_chunk(places[pass], chunk, [&](int part, const uint8_t* from) {
          ptx::copy_async(to + part * kPartBytes, from, places[pass].exists);
        });
        places[pass] = tile.places(first + kStageRows + row);
      }
      ptx::arrive_after_copies(ring_.loaded().at(count_));
    }
  }

  MEGAMOE_DEVICE void multiply(const GradientTile& tile) {
    const int line = warp_index() / (kWarpgroupThreads / kWarpThreads);
    const int num_stages = WarpTeam().first(ceil_div(tile.num_rows, kStageRows));
    Sums sums;
    const float first_sum = call_.first_sum(tile.expert);
#pragma unroll
    for (float& sum : sums) ptx::pin(sum = first_sum);
#pragma unroll 1
    for (int done = 0; done < num_stages; ++done, ++count_) {
      ring_.loaded().await(count_);
      ptx::fence_proxy_shared();
      ptx::wgmma_fence();
#pragma unroll
      for (uint32_t at = 0; at < kPartBytes; at += kStepRows * kLineBytes)
        ptx::wgmma_transposed(
            sums, ptx::transposed_descriptor(stage() + line * kPartBytes, at, kPartBytes),
            ptx::transposed_descriptor(stage(), GradientTile::kOutputLines * kPartBytes + at, kPartBytes));
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ptx::mbarrier_arrive_if(done > 0, ring_.consumed().at(count_ - 1));
    }
    ptx::wgmma_wait<0>();
    ptx::mbarrier_arrive_if(num_stages > 0, ring_.consumed().at(count_ - 1));
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
    if (!tile.has_output_line(line)) return;
    const int first_n = (tile.first_output_line + line) * kLineValues + warp_index() % 4 * 16;
#pragma unroll
    for (int i = 0; i < GradientTile::kInputLines; ++i) {
      if (!tile.has_input_line(i)) break;
      const size_t first = call_.index_of(tile.expert, first_n, (tile.first_input_line + i) * kLineValues);
      if (call_.accumulates) {
        add_line(sums + i * kLineValues / 2, static_cast<float*>(call_.out) + first);
      } else {
        store_line(sums + i * kLineValues / 2, static_cast<Bf16*>(call_.out) + first);
      }
    }
  }

  // Both take a warp's 16 rows of one line. A lane's pair number i lies in chunk i / 2.
  MEGAMOE_DEVICE static int row_of_pair(int i) { return WarpTeam().lane() / 4 + i % 2 * 8; }

  MEGAMOE_DEVICE void add_line(const float* sums, float* out) const {
    const auto pair = [&](int i) -> float2& {
      return reinterpret_cast<float2*>(out + row_of_pair(i) * call_.inputs.width)[i / 2 * 4 + WarpTeam().lane() % 4];
    };
    constexpr int kBatch = 8;  // loads in flight
#pragma unroll
    for (int first = 0; first < 2 * kChunksPerBlock; first += kBatch, sums += 2 * kBatch) {
      float2 before[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) before[i] = pair(first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pair(first + i) = {before[i].x + sums[2 * i], before[i].y + sums[2 * i + 1]};
    }
  }

  // Through shared memory, so that each store writes whole lines.
  MEGAMOE_DEVICE void store_line(const float* sums, Bf16* out) const {
    const int lane = WarpTeam().lane();
    const uint32_t outbox = ring_.end() + warp_index() * kOutboxBytes;
    const auto chunk_at = [&](int row, int chunk) { return outbox + row * kLineBytes + swizzled_chunk(row, chunk); };
#pragma unroll
    for (int i = 0; i < 2 * kChunksPerBlock; ++i)
      ptx::shared_pointer<uint32_t>(chunk_at(row_of_pair(i), i / 2))[lane % 4] =
          ptx::to_bf16_pair(sums[2 * i], sums[2 * i + 1]);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 16; first += kWarpThreads / kChunksPerBlock) {
      const int row = first + lane / kChunksPerBlock, chunk = lane % kChunksPerBlock;
      reinterpret_cast<uint4*>(out + row * call_.inputs.width)[chunk] = ptx::load_shared<uint4>(chunk_at(row, chunk));
    }
    __syncwarp();
  }

  const WeightGradientCall& call_;
  Ring ring_;
  uint32_t count_ = 0;  // of stages, over all of this block's tiles
};

}  // namespace megamoe::training
