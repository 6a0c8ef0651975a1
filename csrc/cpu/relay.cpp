#include "cpu/relay.h"

#include "core/team.h"
#include "cpu/unruly_link.h"
#include "cpu/worker.h"
#include "relay/relay.h"

namespace megamoe::cpu {

void run_relay(const relay::Call& call) {
  const auto run_team = [&](int index) { relay::run_team<HostMemory, SoloTeam>(call, UnrulyLink(call), index); };
  const auto run_teams = [&](int) { run_threads(call.num_teams, failing_rank_on_error(call.rank, run_team)); };
  failing_rank_on_error(call.rank, run_teams)(0);
}

void abandon_call(const Rank& rank) { fail_on_the_host(rank); }

}  // namespace megamoe::cpu
