// The steps of a call that involve peers. A worker stands for one block of a GPU kernel.
#pragma once

#include <algorithm>

#include "cpu/memory_model.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace megamoe::cpu {

inline void fail_on_the_host(const Rank& rank) {
  Watchdog<HostMemory>(rank).fail(Cause::kHostError, {});
  Watchdog<HostMemory>(rank).tell_peers(SoloTeam());
}

// For work that other threads wait for: if it throws, the rank has failed, and their waits end.
template <class Work>
auto failing_rank_on_error(const Rank& rank, Work work) {
  return [&rank, work](int index) {
    try {
      work(index);
    } catch (...) {
      fail_on_the_host(rank);
      throw;
    }
  };
}

template <class Work>
void run_workers(const Rank& rank, Work work) {
  run_threads(rank.num_workers, failing_rank_on_error(rank, work));
}

class Worker {
 public:
  Worker(const Rank& rank, CallKind kind)
      : rank(rank),
        protocol(rank, HostProtocol::current_call(rank, kind)),
        with_shared_(kind == CallKind::kFused),
        words_(CallTables::num_words(rank.shape)) {}

  const Rank& rank;
  const HostProtocol protocol;

  CallTables tables() { return {words_.data(), rank.shape, with_shared_}; }

  template <class Run>
  void drain(Queue queue, uint32_t num_jobs, Run run) const {
    for (uint32_t ticket; (ticket = protocol.draw(queue)) < num_jobs;) run(int(ticket));
  }

  template <class Tokens>
  void publish_inputs(const Inputs& inputs) {
    const InputJobs& jobs = inputs.jobs;
    drain(Queue::kInputs, jobs.count, [&](int job) {
      const auto [begin, end] = jobs.tokens(job);
      if (job < jobs.num_routers) {
        route(inputs.routing, begin * rank.shape.topk, end * rank.shape.topk);
      } else {
        for (int token = begin; token < end; ++token)
          rank.own(rank.layout.outbox_scales)[token] =
              stage_as<Tokens>(inputs.x, token, rank.outbox_row<Tokens>(token));
      }
      protocol.finish_inputs(1, jobs.count);
    });
  }

  void receive_routing(int shared_rows = 0) {
    const bool complete = protocol.receive_route_offsets(tables().routes(), 0, 1);
    tables().routes().tile(SoloTeam(), rank.shape, complete, tables().tiles(), {}, shared_rows);
  }

  template <class Tokens>
  void pull(const RowJob& job, const Inbox& inbox, int inbox_row) {
    if (!protocol.await_peers_ready(SoloTeam(), protocol.phase_of(tables().tiles(), job.tile))) return;
    const int expert = job.tile.expert, first = job.first_row - tables().tiles().first_rows()[expert];
    for (int i = 0; i < job.num_rows; ++i) {
      const RowOrigin origin = tables().routes().origin_of(rank, expert, first + i);
      const Route route = origin.route(rank);
      const auto [codes, scale] = origin.token<Tokens>(rank, origin.token_index(rank, route));
      origin.admit(rank, route, inbox, inbox_row + i);
      store_staged<Tokens>(codes, scale, rank.shape.hidden, inbox.tokens, inbox_row + i);
    }
  }

  // A failed call leaves NaN.
  void sum(const Routing& routing, SharedRows shared, Bf16* y, int worker) const {
    const Shape& shape = rank.shape;
    const bool complete = protocol.await_peers_done(SoloTeam());
    for (int token = worker; token < routing.num_tokens; token += rank.num_workers)
      sum_token(shape, token, complete, shared, y, [&](int choice) {
        const int slot = token * shape.topk + choice;
        return is_used(routing.id(slot), shape) ? rank.result_row(Home::of(rank.index, slot)) : nullptr;
      });
  }

 private:
  void route(const Routing& routing, int begin, int end) {
    const Shape& shape = rank.shape;
    int *offsets = tables().sort_offsets(), *cursors = tables().sort_cursors();
    std::fill_n(offsets, shape.num_experts, 0);
    std::fill_n(cursors, shape.num_experts, 0);
    for (int slot = 0; slot < routing.num_tokens * shape.topk; ++slot) {
      if (!is_used(routing.id(slot), shape)) continue;
      ++offsets[routing.id(slot)];
      cursors[routing.id(slot)] += slot < begin;
    }
    exclusive_scan(SoloTeam(), offsets, shape.num_experts);
    for (int word = 0; begin == 0 && word < RouteTable::num_words(shape); ++word)
      protocol.send_route_offset(word, offsets);
    for (int slot = begin; slot < end; ++slot) {
      const int64_t id = routing.id(slot);
      if (is_used(id, shape)) rank.place_route(offsets[id] + cursors[id]++, {slot, routing.weights[slot]});
    }
  }

  bool with_shared_;
  std::vector<int> words_;
};

}  // namespace megamoe::cpu
