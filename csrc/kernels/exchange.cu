// The unfused dispatch and combine, and set-up's handshake.
#include "device/inputs.cuh"
#include "device/sum.cuh"
#include "device/transfer.cuh"
#include "formats/table.h"
#include "kernels/launch.h"

namespace megamoe::kernels {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kCopyBatch = 16;

MEGAMOE_DEVICE uint32_t draw_for_warp(const Rank& rank, Queue queue) {
  return WarpTeam().lane() == 0 ? DeviceProtocol::draw(rank, queue) : 0;
}

// Every warp takes jobs of rows, once the peers are ready; the last block to finish raises `done`.
template <class Move>
MEGAMOE_DEVICE void transfer_rows(const Rank& rank, const DeviceProtocol& protocol, const TileTable& table,
                                  uint32_t ticket, uint32_t& jobs_finished, Move move) {
  const int job_rows = rows_per_job(table.num_rows(), rank.shape.hidden, rank.num_workers * kWarps);
  const uint32_t num_jobs = ceil_div(table.num_rows(), job_rows);
  // A peer that is not ready may still be reading its result slots.
  if (ticket < num_jobs && !protocol.await_peers_ready(WarpTeam())) ticket = num_jobs;
  with_row_lanes(job_rows, [&](auto lanes) {
    drain(protocol, Queue::kTransfers, ticket, num_jobs, [&](int index) {
      auto turn = RowTurn::of(RowJob::at(table, index * job_rows, job_rows), table, index * job_rows);
#pragma unroll 1
      do {
        move(turn, lanes);
      } while (turn.step(lanes.rows));
      __syncwarp();
      if (WarpTeam().lane() == 0) atomicAdd(&jobs_finished, 1);
    });
  });
  const bool is_first = __syncthreads_or(ticket == 0);
  if (threadIdx.x == 0 && (jobs_finished > 0 || is_first)) protocol.finish_transfers(jobs_finished, num_jobs);
}

template <class Tokens>
__global__ void __launch_bounds__(kThreads, 1)
    dispatch_kernel(const __grid_constant__ Rank rank, const __grid_constant__ DispatchCall call) {
  extern __shared__ int table_words[];
  __shared__ InputState input_state;
  __shared__ uint32_t jobs_finished;
  const CallTables tables{table_words, rank.shape};
  const TileTable table = tables.tiles();
  const WarpTeam warp;
  const DeviceProtocol protocol(rank, DeviceProtocol::current_call(rank, CallKind::kDispatch));
  const uint32_t drawn = draw_for_warp(rank, Queue::kTransfers);
  if (threadIdx.x == 0) {
    input_state.ticket = protocol.draw(Queue::kInputs);
    jobs_finished = 0;
  }
  if (warp_index() == 1) {
    const uint32_t worker = warp.first(draw_for_warp(rank, Queue::kWorkers));
    if (warp.lane() == 0) protocol.check_alone(worker);
    if (worker == 0) protocol.send_identity(warp, call.identity_source);
  }
  __syncthreads();

  publish_inputs<Tokens, kWarps>(rank, protocol, call.inputs, input_state, tables);
  if constexpr (Tokens::kHasScales) publish_long_rows<kWarps>(rank, protocol, call.inputs, input_state);
  const bool complete = __syncthreads_and(protocol.receive_route_offsets(tables.routes(), threadIdx.x, kThreads));
  if (warp_index() == 0) tables.routes().tile(warp, rank.shape, complete, table);
  if (warp_index() == 1) protocol.check_identities(warp);
  __syncthreads();

  const uint32_t ticket = warp.first(drawn);
  if (ticket == 0) {
    for (int e = warp.lane(); e < table.num_experts; e += warp.kSize) call.rows_per_expert[e] = table.counts()[e];
    if (call.statistics) table.add_counts_to(warp, call.statistics);
  }
  transfer_rows(rank, protocol, table, ticket, jobs_finished, [&](const RowTurn& turn, auto lanes) {
    pull_rows<Tokens>(rank, tables.routes(), turn, lanes, call.inbox, CopyInRegisters<kCopyBatch>());
  });

  if (warp_index() != 0) return;
  if (blockIdx.x == 0) protocol.await_peers_done(warp);
  if (protocol.leave(warp, 0) && protocol.has_failed()) call.mark_failed(warp, table.num_experts);
}

__global__ void __launch_bounds__(kThreads, 1)
    combine_kernel(const __grid_constant__ Rank rank, const __grid_constant__ CombineCall call) {
  __shared__ int words[TileTable::num_words(kMaxExperts)];
  __shared__ uint32_t jobs_finished;
  const Grouping& grouping = call.grouping;
  const TileTable table{words, grouping.num_experts};
  const WarpTeam warp;
  const DeviceProtocol protocol(rank, DeviceProtocol::current_call(rank, CallKind::kCombine));
  const uint32_t ticket = warp.first(draw_for_warp(rank, Queue::kTransfers));
  if (ticket == 0 && warp.lane() == 0) protocol.finish_inputs(0, 0);
  if (ticket == 1) protocol.send_no_routes(warp);
  if (threadIdx.x == 0) jobs_finished = 0;
  if (threadIdx.x == 2 * kWarpThreads) protocol.check_alone(protocol.draw(Queue::kWorkers));
  if (warp_index() == 1) grouping.tile(warp, table);
  __syncthreads();

  transfer_rows(rank, protocol, table, ticket, jobs_finished, [&](const RowTurn& turn, auto lanes) {
    if (lanes.row() >= turn.num_rows) return;
    const int row = turn.row + lanes.row(), hidden = rank.shape.hidden;
    const Home home = call.homes[row];
    if (rank.exists(home))
      copy_row<kCopyBatch>(call.rows + size_t(row) * hidden, hidden * sizeof(Bf16) / kLineBytes, lanes,
                           RowTarget::contiguous(rank.pushed_row(home)));
  });
  sum_results<2>(rank, protocol, call.routing, call.shared, call.y, warp_index() * gridDim.x + blockIdx.x,
                 gridDim.x * kWarps);

  __syncthreads();
  if (warp_index() == 0) protocol.leave(warp, 0);
}

__global__ void handshake_kernel(const __grid_constant__ Rank rank, const HandshakeCall call) {
  call.echoes[threadIdx.x] = handshake<DeviceMemory>(rank, threadIdx.x, call.nonce);
}

void preload_exchange() {
  preload(handshake_kernel);
  for_each_token_type([]<class Tokens>(Tokens) { preload(dispatch_kernel<Tokens>, kMaxTableWords * sizeof(int)); });
  preload(combine_kernel);
}

void launch(const Rank& rank, const HandshakeCall& call, cudaStream_t stream) {
  handshake_kernel<<<1, rank.shape.num_ranks, 0, stream>>>(rank, call);
}

void launch(const Rank& rank, const DispatchCall& call, cudaStream_t stream) {
  const auto kernel = with_tokens(call.tokens, []<class Tokens>(Tokens) { return dispatch_kernel<Tokens>; });
  kernel<<<rank.num_workers, kThreads, CallTables::num_words(rank.shape) * sizeof(int), stream>>>(rank, call);
}

void launch(const Rank& rank, const CombineCall& call, cudaStream_t stream) {
  combine_kernel<<<rank.num_workers, kThreads, 0, stream>>>(rank, call);
}

}  // namespace megamoe::kernels
