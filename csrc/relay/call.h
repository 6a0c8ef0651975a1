// The arguments of the relay, which runs beside a rank's kernel and carries its traffic to and from other nodes.
#pragma once

#include "core/calls.h"
#include "relay/layout.h"

namespace megamoe::relay {

struct Call {
  Rank rank;
  Layout layout;
  uint64_t partners[kMaxRanks] = {};  // [hop], as the link names them
  int num_teams = 0;                  // the same on every rank
  int most_put_bytes = 0;             // A longer row is cut up, so that several carriers share it.

  Routing routing = {};                 // the kernel's own
  int token_bytes = 0;                  // of a row of the outbox
  bool in_phases = false;               // whether a fused call's tokens are sent so
  bool has_shared = false;              // whether a fused call's first tiles are a shared expert's
  IdentitySource identity_source = {};  // of a fused call

  MEGAMOE_INLINE int num_carriers() const { return num_teams - 1; }
};

}  // namespace megamoe::relay
