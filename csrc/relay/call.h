// The arguments of the relay, which runs beside a rank's kernel and carries its traffic to and from other nodes.
#pragma once

#include "core/rank.h"
#include "relay/layout.h"

namespace megamoe::relay {

struct Call {
  Rank rank;
  Layout layout;
  uint64_t partners[kMaxRanks];  // [hop], as the link names them
  int num_tokens;
  int token_bytes;                      // of a row of the outbox
  bool has_shared;                      // whether a fused call's first tiles are a shared expert's
  IdentitySource identity_source = {};  // of a fused call
};

}  // namespace megamoe::relay
