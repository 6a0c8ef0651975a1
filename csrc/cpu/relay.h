// The relay on threads, over a stand-in for the network.
#pragma once

#include "relay/call.h"

namespace megamoe::cpu {

// It returns when the call's traffic has ended, so the rank's own call must run on another thread.
void run_relay(const relay::Call&);

// Ends the rank's waits, for a caller who could not start that call.
void abandon_call(const Rank&);

}  // namespace megamoe::cpu
