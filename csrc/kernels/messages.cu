// The collective transport's kernels. None waits for anything.
#include "device/block_team.cuh"
#include "device/sum.cuh"
#include "device/transfer.cuh"
#include "kernels/each_row.cuh"
#include "kernels/messages.h"

namespace megamoe::kernels {
namespace {

struct WarpRows {
  MEGAMOE_DEVICE float stage(const TokenRows& x, int token, Fp8* codes) const {
    return stage_token<8>(x, token, WholeWarp(), RowTarget::contiguous(codes));
  }
  MEGAMOE_DEVICE void copy(const Bf16* from, int hidden, Bf16* to) const {
    copy_row<8>(from, hidden * sizeof(Bf16) / kLineBytes, WholeWarp(), RowTarget::contiguous(to));
  }
};

MEGAMOE_INLINE int segments_in(const Payload& payload) {
  return ceil_div(payload.batch.format.shape.hidden, kChunkValues * kWarpThreads);
}

}  // namespace

__global__ void __launch_bounds__(BlockTeam::kSize) plan_kernel(const __grid_constant__ PlanCall call) {
  for (int job = blockIdx.x; job < call.num_jobs(); job += gridDim.x) call.run(BlockTeam(), job);
}

template <class Call>
__global__ void __launch_bounds__(kRowThreads) lines_kernel(const __grid_constant__ Call call) {
  for_each_row(call.num_jobs(), [&](int job) { call.run(WarpTeam(), WarpRows(), job); });
}

// A warp takes a segment of one token, a chunk for each lane.
__global__ void __launch_bounds__(kRowThreads) sum_replies_kernel(const __grid_constant__ SumRepliesCall call) {
  constexpr int kSlotBatch = 8;
  static_assert(kMaxTopk <= kWarpThreads && kWarpThreads % kSlotBatch == 0);
  const Payload& payload = call.payload;
  const Shape& shape = payload.batch.format.shape;
  const int lane = WarpTeam().lane(), segments = segments_in(payload);
  const bool is_healthy = call.is_healthy<DeviceMemory>(WarpTeam());

  for_each_row(payload.num_tokens * segments, [&](int job) {
    const int token = payload.first_token + job / segments;
    const int column = (job % segments * kWarpThreads + lane) * kChunkValues;
    auto load = [&](const Bf16* rows, int row) {
      if (row < 0 || column >= shape.hidden) return uint4{};
      return __ldcs(reinterpret_cast<const uint4*>(rows + size_t(row) * shape.hidden + column));
    };
    const int row_of_lane = lane < shape.topk ? payload.result_row(token, lane) : -1;

    ChunkSum sum;
    for (int first = 0; first < shape.topk; first += kSlotBatch) {
      uint4 loaded[kSlotBatch];
#pragma unroll
      for (int s = 0; s < kSlotBatch; ++s)
        loaded[s] = load(call.replies, __shfl_sync(kWholeWarp, row_of_lane, first + s));
#pragma unroll
      for (uint4 chunk : loaded) sum.add(chunk);
    }
    if (call.shared.rows) sum.add(load(call.shared.rows, token), call.shared.gate(token));
    if (column < shape.hidden)
      *reinterpret_cast<uint4*>(call.y + size_t(token) * shape.hidden + column) = sum.rounded(is_healthy);
  });
}

__global__ void count_kernel(const CountCall call) { call.run(); }

// One block, so that a healthy call pays for one read of host memory.
__global__ void __launch_bounds__(BlockTeam::kSize) fill_nan_kernel(const FillNanCall call) {
  if (!__syncthreads_or(threadIdx.x == 0 && *call.flag)) return;
  for (size_t at = threadIdx.x; at < call.num_values; at += blockDim.x) call.values[at] = kBf16Nan;
}

template <class Call>
static void launch_lines(const Call& call, cudaStream_t stream) {
  lines_kernel<<<grid_for(call.num_jobs()), kRowThreads, 0, stream>>>(call);
}

void preload_messages() {
  preload(plan_kernel);
  preload(lines_kernel<WriteLinesCall>);
  preload(lines_kernel<ReadLinesCall>);
  preload(lines_kernel<ReplyCall>);
  preload(sum_replies_kernel);
  preload(count_kernel);
  preload(fill_nan_kernel);
}

void launch(const PlanCall& call, cudaStream_t stream) {
  plan_kernel<<<lesser(call.num_jobs(), 2048), BlockTeam::kSize, 0, stream>>>(call);
}

void launch(const WriteLinesCall& call, cudaStream_t stream) { launch_lines(call, stream); }

void launch(const ReadLinesCall& call, cudaStream_t stream) { launch_lines(call, stream); }

void launch(const ReplyCall& call, cudaStream_t stream) { launch_lines(call, stream); }

void launch(const SumRepliesCall& call, cudaStream_t stream) {
  sum_replies_kernel<<<grid_for(call.payload.num_tokens * segments_in(call.payload)), kRowThreads, 0, stream>>>(call);
}

void launch(const CountCall& call, cudaStream_t stream) { count_kernel<<<1, 1, 0, stream>>>(call); }

void launch(const FillNanCall& call, cudaStream_t stream) { fill_nan_kernel<<<1, BlockTeam::kSize, 0, stream>>>(call); }

}  // namespace megamoe::kernels
