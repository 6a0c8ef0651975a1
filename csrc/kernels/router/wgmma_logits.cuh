// One block's tile of the gate GEMM on wgmma, for a BF16 gate. Hopper adds up a step of K as it does in mma.sync, so a
// logit has the bits that logits.cuh gives it. Each warpgroup takes 64 tokens, and a third issues the copies.
#pragma once

#include "gemm/fixed_ring.cuh"
#include "kernels/router/tile_origin.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/wgmma.cuh"

namespace megamoe::router {

struct MappedCall {
  Call call;
  TensorMap x, gate;  // A box is one line of each of a tile's rows.
};

template <int kExperts>
class WgmmaLogits {
  static constexpr int kTokens = kWide.tokens, kGroupTokens = 64,
                       kMathThreads = kTokens / kGroupTokens * kWarpgroupThreads;
  static constexpr uint32_t kGateAt = kTokens * kLineBytes, kStageBytes = kGateAt + kExperts * kLineBytes;
  static constexpr int kStages = 200 * 1024 / kStageBytes;

 public:
  static constexpr TileShape kShape{kExperts, kTokens};
  static constexpr int kThreads = kMathThreads + kWarpgroupThreads;
  static constexpr uint32_t kSharedBytes = gemm::FixedRing<kStages, kStageBytes>::kSharedBytes;

  MEGAMOE_DEVICE WgmmaLogits(const MappedCall& mapped, uint32_t memory)
      : mapped_(mapped), call_(mapped.call), ring_(memory), origin_(TileOrigin::of_block(call_, kExperts, kTokens)) {}

  MEGAMOE_DEVICE void run() const {
    if (threadIdx.x == 0) ring_.init(1, kMathThreads);
    ptx::fence_proxy_shared();
    __syncthreads();
    ptx::await_last_kernel();
    ptx::let_next_kernel_start();
    if (warp_index() < kMathThreads / kWarpThreads) {
      ptx::grow_registers<232>();
      multiply();
    } else {
      ptx::shrink_registers<40>();
      if (threadIdx.x == kMathThreads) load();
    }
  }

 private:
  using Sums = float[kExperts / 2];

  MEGAMOE_DEVICE void load() const {
#pragma unroll 1
    for (int count = 0; count < origin_.num_stages; ++count) {
      const int k = origin_.k + count * kStageK;
      const uint32_t stage = ring_.stage(count), barrier = ring_.loaded().at(count);
      ring_.await_room(count);
      ptx::mbarrier_arrive_expecting(barrier, kStageBytes);
      ptx::matrix_load(stage, &mapped_.x, k, origin_.token, barrier);
      ptx::matrix_load(stage + kGateAt, &mapped_.gate, k, origin_.expert, barrier);
    }
  }

  MEGAMOE_DEVICE void multiply() const {
#pragma unroll 1
    for (int first = 0; first < origin_.num_stages; first += kSpanK / kStageK) {
      Sums span = {};
#pragma unroll 1
      for (int at = first; at < lesser(first + kSpanK / kStageK, origin_.num_stages); at += kSegmentK / kStageK) {
        Sums segment = {};
        multiply_segment(at, lesser(at + kSegmentK / kStageK, origin_.num_stages), segment);
#pragma unroll
        for (int i = 0; i < kExperts / 2; ++i) span[i] = add_segment(span[i], segment[i]);
      }
      if (first > 0) {
        Sums before = {};
        for_each_pair([&](int i, float2* at) {
          const float2 pair = *at;
          before[i] = pair.x, before[i + 1] = pair.y;
        });
#pragma unroll
        for (int i = 0; i < kExperts / 2; ++i) span[i] = add_segment(before[i], span[i]);
      }
      for_each_pair([&](int i, float2* at) { *at = {span[i], span[i + 1]}; });
    }
  }

  MEGAMOE_DEVICE void multiply_segment(int first, int end, Sums& sums) const {
    const uint32_t own_tokens = warp_index() / 4 * kGroupTokens * kLineBytes;
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
    int count = first;
#pragma unroll 1
    do {
      ring_.loaded().await(count);
      ptx::wgmma_fence();
#pragma unroll
      for (uint32_t at = 0; at < kLineBytes; at += kStepBytes)
        ptx::wgmma_bf16(sums, ptx::swizzled_descriptor(ring_.stage(count) + own_tokens, at),
                        ptx::swizzled_descriptor(ring_.stage(count), kGateAt + at));
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ptx::mbarrier_arrive_if(count > first, ring_.consumed().at(count - 1));
    } while (++count < end);
    ptx::wgmma_wait<0>();
    ring_.consumed().arrive(end - 1);
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
  }

  // Calls run(index among this thread's sums, address) for the pairs of logits that exist. E is even.
  template <class Run>
  MEGAMOE_DEVICE void for_each_pair(Run run) const {
    const int thread = ptx::read_thread_index(), first = origin_.expert + thread % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = origin_.token + thread / kWarpThreads * 16 + half * 8 + thread % kWarpThreads / 4;
      const int count = token < call_.sizes.num_tokens ? call_.sizes.num_experts - first : 0;
      float* logits = call_.part(blockIdx.y, token) + first;
#pragma unroll
      for (int i = 0; i < kExperts / 8; ++i)
        if (i * 8 < count) run(i * 4 + half * 2, reinterpret_cast<float2*>(logits + i * 8));
    }
  }

  const MappedCall& mapped_;
  const Call& call_;
  gemm::FixedRing<kStages, kStageBytes> ring_;
  TileOrigin origin_;
};

}  // namespace megamoe::router
