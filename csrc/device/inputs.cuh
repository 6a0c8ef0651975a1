// The sender's half of a dispatch: the queue of jobs that route this rank's slots and stage its tokens.
#pragma once

#include "device/outbox.cuh"
#include "device/recorder.cuh"
#include "device/routing.cuh"

namespace megamoe {

// What a thread group keeps in shared memory for the input queue.
struct InputState {
  uint32_t ticket;
  int scratch[kWarpThreads];
};

// Runs input jobs while the block's ticket, which `state` holds, is below `end`.
template <int kWarps, class Recorder, class Run>
MEGAMOE_DEVICE void run_input_jobs(const DeviceProtocol& protocol, const InputJobs& jobs, int end, InputState& state,
                                   Recorder record, Run run) {
  using Team = ThreadGroup<kWarps>;
  for (int job = Team::read(state.ticket); job < end;) {
    const uint32_t next = threadIdx.x == 0 ? protocol.draw(Queue::kInputs) : 0;
    record(job < jobs.num_routers ? Activity::kRoute : Activity::kStageInputs);
    run(job < jobs.num_routers, jobs.tokens(job));
    record(Activity::kSignal);
    job = Team::renew(state.ticket, [&] { return next; });
    // The last warp signals, since its fences take microseconds and it is the least likely to have a row to pull.
    if (threadIdx.x == Team::kThreads - 1) protocol.finish_inputs(1, jobs.count);
    __syncwarp();
  }
}

// Every job, but for the staging of rows that are too long for a thread group.
template <class Tokens, int kWarps, int kIdsInFlight = 8, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_inputs(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                   InputState& state, const CallTables& tables, Recorder record = {}) {
  const InputJobs& jobs = inputs.jobs;
  const int end = jobs.rows_are_long ? jobs.num_routers : jobs.count, topk = rank.shape.topk;
  run_input_jobs<kWarps>(protocol, jobs, end, state, record, [&](bool routes, InputJobs::Tokens tokens) {
    if (routes)
      return route<kWarps, kIdsInFlight>(rank, protocol, inputs.routing, tokens.begin * topk, tokens.end * topk,
                                         tables);
    if constexpr (Tokens::kHasScales) {
      fill_outbox(rank, inputs.x, tokens, ThreadGroupLanes<kWarps>::of(jobs.warps_per_token, state.scratch));
    } else {
      copy_to_outbox<Tokens, kWarps>(rank, inputs.x, tokens);
    }
  });
}

// The jobs that publish_inputs() left.
template <int kWarps, class Recorder = NoRecorder>
MEGAMOE_DEVICE void publish_long_rows(const Rank& rank, const DeviceProtocol& protocol, const Inputs& inputs,
                                      InputState& state, Recorder record = {}) {
  run_input_jobs<kWarps>(protocol, inputs.jobs, inputs.jobs.count, state, record, [&](bool, InputJobs::Tokens tokens) {
    fill_outbox_with_long_rows<kWarps>(rank, inputs.x, tokens);
  });
}

}  // namespace megamoe
