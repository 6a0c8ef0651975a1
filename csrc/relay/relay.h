// The relay's teams: carriers, and then the proxy. All must run at once.
#pragma once

#include "relay/carrier.h"
#include "relay/proxy.h"

namespace megamoe::relay {

template <class Memory, class Team, class Link>
MEGAMOE_INLINE void run_team(const Call& call, Link link, int index) {
  Station<Memory, Team, Link> station(call, link, index);
  station.leave(station.await_own_kernel() &&
                (index < call.num_carriers() ? Carrier(station).run() : Proxy(station).run()));
}

}  // namespace megamoe::relay
