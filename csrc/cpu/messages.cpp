// The collective transport's operations.
#include "cpu/backend.h"
#include "cpu/memory_model.h"
#include "cpu/rows.h"

namespace megamoe::cpu {
namespace {

struct HostRows {
  float stage(const TokenRows& x, int token, Fp8* codes) const { return restage(read_row(x, token, x.k), codes); }
  void copy(const Bf16* from, int hidden, Bf16* to) const { std::copy_n(from, hidden, to); }
};

template <class Call>
void run_jobs(const Call& call) {
  for (int job = 0; job < call.num_jobs(); ++job) call.run(SoloTeam(), HostRows(), job);
}

}  // namespace

void CpuBackend::plan(const PlanCall& call) const {
  for (int job = 0; job < call.num_jobs(); ++job) call.run(SoloTeam(), job);
}

void CpuBackend::write_lines(const WriteLinesCall& call) const { run_jobs(call); }

void CpuBackend::read_lines(const ReadLinesCall& call) const { run_jobs(call); }

void CpuBackend::reply(const ReplyCall& call) const { run_jobs(call); }

void CpuBackend::sum_replies(const SumRepliesCall& call) const {
  const Payload& payload = call.payload;
  const Shape& shape = payload.batch.format.shape;
  const bool is_healthy = call.is_healthy<HostMemory>(SoloTeam());
  for (int token = payload.first_token; token < payload.first_token + payload.num_tokens; ++token)
    sum_token(shape, token, is_healthy, call.shared, call.y, [&](int choice) {
      const int row = payload.result_row(token, choice);
      return row < 0 ? nullptr : call.replies + size_t(row) * shape.hidden;
    });
}

void CpuBackend::count(const CountCall& call) const { call.run(); }

void CpuBackend::fill_nan_if(const FillNanCall& call) const {
  if (*call.flag) std::fill_n(call.values, call.num_values, kBf16Nan);
}

}  // namespace megamoe::cpu
