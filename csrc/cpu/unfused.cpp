// Set-up's operations, and the unfused path's.
#include "cpu/backend.h"
#include "cpu/multiply.h"
#include "cpu/worker.h"

namespace megamoe::cpu {
namespace {

// Ticket 0 exists even when there are no rows, so that someone raises `done`.
template <class Once, class Move>
void transfer_rows(Worker& worker, Once once, Move move) {
  const TileTable table = worker.tables().tiles();
  const int num_jobs = greater(ceil_div(table.num_rows(), kRowAlignment), 1);
  worker.drain(Queue::kTransfers, num_jobs, [&](int index) {
    if (index == 0) once();
    if (table.num_rows() > 0) move(RowJob::at(table, index * kRowAlignment, kRowAlignment));
    worker.protocol.finish_transfers(1, num_jobs);
  });
}

}  // namespace

void CpuBackend::pack(const PackCall& call) const {
  for (int64_t pair = 0; pair < call.num_row_pairs(); ++pair) pack_row_pair(SoloTeam(), call, pair);
}

void CpuBackend::map_experts(const MapCall& call) const {
  for (int slot = 0; slot < call.ids.num_slots(); ++slot) call.map(slot);
}

void CpuBackend::place_experts(const PlaceCall& call) const {
  const IdMapping& ids = call.ids;
  ReplicaLists replicas;
  replicas.build(SoloTeam(), call.placement);
  *call.digest = replicas.digest();
  for (int slot = 0; slot < ids.num_slots(); ++slot)
    ids.physical[slot] = replicas.pick(call.placement, ids.logical.id(slot), ids.turn(slot));
}

void CpuBackend::handshake(const Rank& rank, const HandshakeCall& call) const {
  for (int peer = 0; peer < rank.shape.num_ranks; ++peer)
    call.echoes[peer] = megamoe::handshake<HostMemory>(rank, peer, call.nonce);
}

template <class Tokens>
static void dispatch_as(const Rank& rank, const DispatchCall& call) {
  run_workers(rank, [&](int index) {
    Worker worker(rank, CallKind::kDispatch);
    if (index == 0) worker.protocol.send_identity(SoloTeam(), call.identity_source);
    worker.publish_inputs<Tokens>(call.inputs);
    worker.receive_routing();
    worker.protocol.check_identities(SoloTeam());
    const TileTable table = worker.tables().tiles();
    auto report_counts = [&] {
      std::copy_n(table.counts(), table.num_experts, call.rows_per_expert);
      if (call.statistics) table.add_counts_to(SoloTeam(), call.statistics);
    };
    transfer_rows(worker, report_counts,
                  [&](const RowJob& job) { worker.pull<Tokens>(job, call.inbox, job.first_row); });
    worker.protocol.await_peers_done(SoloTeam());
    if (worker.protocol.leave(SoloTeam(), 0) && worker.protocol.has_failed())
      call.mark_failed(SoloTeam(), table.num_experts);
  });
}

void CpuBackend::dispatch(const Rank& rank, const DispatchCall& call) const {
  with_tokens(call.tokens, [&]<class Tokens>(Tokens) { dispatch_as<Tokens>(rank, call); });
}

void CpuBackend::stage(const StageCall& call) const {
  with_tokens(call.tokens, [&]<class Tokens>(Tokens) {
    std::vector<uint8_t> codes(staged_bytes<Tokens>(call.x.k));
    for (int row = 0; row < call.num_rows; ++row) {
      const float scale = stage_as<Tokens>(call.x, row, codes.data());
      store_staged<Tokens>(codes.data(), scale, call.x.k, call.out, row);
    }
  });
}

void CpuBackend::gemm(const GemmCall& call) const {
  std::vector<int> words(TileTable::num_words(call.grouping.num_experts));
  const TileTable table{words.data(), call.grouping.num_experts};
  call.grouping.tile(SoloTeam(), table);
  const PackedWeights& weights = call.weights;
  const auto order = GemmOrder::of(table, weights.row_blocks(), kMaxBandTiles, call.num_workers);
  run_threads(call.num_workers, [&](int worker) {
    for (int index = worker; index < table.num_tiles() * order.items_per_tile; index += call.num_workers) {
      const GemmItem item = order.item(table, index / order.items_per_tile, index % order.items_per_tile);
      multiply(weights, call.tokens, call.bias_factors, item.tile.first_row, item.tile.expert, item,
               [&](int token, int weight_row, const Bf16* outputs) {
                 Bf16* row = call.out + size_t(item.tile.first_row + token) * weights.num_rows;
                 for (int r = 0; r < kSlabRows; ++r) row[weights.original_row(weight_row + r)] = outputs[r];
               });
    }
  });
}

void CpuBackend::swiglu(const SwigluCall& call) const {
  const bool quantizes = has_scales(call.tokens);
  GroupedRow groups(call.intermediate / kGroupK);
  for (int row = 0, end = call.grouping.padded_rows(SoloTeam()); row < end; ++row) {
    for (int group = 0; group < int(groups.size()); ++group) {
      const Bf16* gate = call.gates(row) + group * kGroupK;
      const GroupValues values = activate(gate, gate + call.up_at(), call.routing_weights[row], call.activation);
      if (quantizes) {
        groups[group] = quantize(values);
      } else {
        store_group(values, call.out, row, group);
      }
    }
    if (quantizes) cpu::stage(groups, call.out, row);
  }
}

void CpuBackend::combine(const Rank& rank, const CombineCall& call) const {
  const int hidden = rank.shape.hidden;
  run_workers(rank, [&](int index) {
    Worker worker(rank, CallKind::kCombine);
    call.grouping.tile(SoloTeam(), worker.tables().tiles());
    auto raise_ready = [&] {
      worker.protocol.send_no_routes(SoloTeam());
      worker.protocol.finish_inputs(0, 0);
    };
    transfer_rows(worker, raise_ready, [&](const RowJob& job) {
      // A peer that is not ready may still be reading its result slots.
      if (!worker.protocol.await_peers_ready(SoloTeam())) return;
      for (int row = job.first_row; row < job.first_row + job.num_rows; ++row)
        if (rank.exists(call.homes[row]))
          std::copy_n(call.rows + size_t(row) * hidden, hidden, rank.pushed_row(call.homes[row]));
    });
    worker.sum(call.routing, call.shared, call.y, index);
    worker.protocol.leave(SoloTeam(), 0);
  });
}

}  // namespace megamoe::cpu
