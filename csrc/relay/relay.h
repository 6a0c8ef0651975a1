// The relay's teams: carriers, and then the proxy. All must run at once, and every rank must have equally many.
#pragma once

#include "relay/carrier.h"
#include "relay/proxy.h"

namespace megamoe::relay {

template <class Memory, class Team, class Link>
MEGAMOE_INLINE void run_team(const Call& call, Link link, int index, int num_teams) {
  const int num_carriers = num_teams - 1;
  if (index == num_carriers) return Proxy<Memory, Team, Link>(call, link, num_carriers).run();
  Carrier<Memory, Team, Link>(call, link, index, num_carriers).run();
}

}  // namespace megamoe::relay
