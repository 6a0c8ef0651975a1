#include "cpu/relay.h"

#include "core/team.h"
#include "cpu/unruly_link.h"
#include "cpu/worker.h"
#include "relay/relay.h"

namespace megamoe::cpu {

void run_relay(const relay::Call& call) {
  constexpr int kTeams = 3;
  const auto run_team = [&](int index) {
    relay::run_team<HostMemory, SoloTeam>(call, UnrulyLink(call), index, kTeams);
  };
  failing_rank_on_error(call.rank, [&](int) { run_threads(kTeams, failing_rank_on_error(call.rank, run_team)); })(0);
}

void abandon_call(const Rank& rank) { fail_on_the_host(rank); }

}  // namespace megamoe::cpu
