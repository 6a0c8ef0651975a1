// The steps of a call that involve peers. A worker stands for one block of a GPU kernel.
#pragma once

#include <algorithm>

#include "cpu/memory_model.h"
#include "cpu/rows.h"

namespace megamoe::cpu {

class Worker {
 public:
  explicit Worker(const Rank& rank)
      : rank(rank), protocol(rank, HostProtocol::current_call(rank)), words_(CallTables::num_words(rank.shape)) {}

  const Rank& rank;
  const HostProtocol protocol;

  CallTables tables() { return {words_.data(), rank.shape}; }

  template <class Run>
  void drain(Queue queue, uint32_t num_jobs, Run run) const {
    for (uint32_t ticket; (ticket = protocol.draw(queue)) < num_jobs;) run(int(ticket));
  }

  void publish_inputs(const TokenRows& x, const Routing& routing) {
    const auto jobs = InputJobs::of(routing.num_tokens, rank.num_workers);
    drain(Queue::kInputs, jobs.count, [&](int job) {
      if (job == 0) {
        route(routing);
      } else {
        for (int token = jobs.first_token(job); token < lesser(jobs.first_token(job + 1), routing.num_tokens); ++token)
          rank.own(rank.layout.outbox_scales)[token] = restage(read_row(x, token), rank.outbox_row(rank.index, token));
      }
      protocol.finish_inputs(1, jobs.count);
    });
  }

  void receive_routing() {
    const bool complete = protocol.receive_route_offsets(tables().routes(), 0, 1);
    tables().routes().tile(SoloTeam(), rank.shape, complete, tables().tiles());
  }

  void pull(const RowJob& job, const Inbox& inbox, int inbox_row) {
    protocol.await_peers_ready(SoloTeam());
    const int expert = job.tile.expert, first = job.first_row - tables().tiles().first_rows()[expert];
    for (int i = 0; i < job.num_rows; ++i) {
      const Fp8* codes = tables().routes().admit(rank, expert, first + i, inbox, inbox_row + i, true);
      store_staged(codes, rank.shape.hidden, inbox.tokens, inbox_row + i);
    }
  }

  // A failed call leaves NaN.
  void sum(const Routing& routing, Bf16* y, int worker) const {
    const Shape& shape = rank.shape;
    const bool complete = protocol.await_peers_done(SoloTeam());
    std::vector<float> sums;
    for (int token = worker; token < routing.num_tokens; token += rank.num_workers) {
      sums.assign(shape.hidden, complete ? 0 : NAN);
      for (int slot = token * shape.topk; complete && slot < (token + 1) * shape.topk; ++slot) {
        if (!is_used(routing.id(slot), shape)) continue;
        const Bf16* result = rank.result_row(Home::of(rank.index, slot));
        for (int h = 0; h < shape.hidden; ++h) sums[h] += bf16_to_float(result[h]);
      }
      std::ranges::transform(sums, y + size_t(token) * shape.hidden, to_bf16);
    }
  }

 private:
  void route(const Routing& routing) {
    const Shape& shape = rank.shape;
    const int num_slots = routing.num_tokens * shape.topk;
    int* offsets = tables().sort_offsets();
    for (int slot = 0; slot < num_slots; ++slot)
      if (is_used(routing.id(slot), shape)) ++offsets[routing.id(slot)];
    exclusive_scan(SoloTeam(), offsets, shape.num_experts);
    for (int word = 0; word < RouteTable::num_words(shape); ++word) protocol.send_route_offset(word, offsets);
    for (int slot = 0; slot < num_slots; ++slot)
      if (is_used(routing.id(slot), shape)) rank.own(rank.layout.routes)[offsets[routing.id(slot)]++] = {slot, routing.weights[slot]};
  }

  std::vector<int> words_;
};

}  // namespace megamoe::cpu
