// A large batch from another node arrives in phases, so that the first GEMMs need not wait for all of it.
//
// A token travels in the phase of the first local expert that needs it, and each phase doubles the experts that are
// served. Phases count down: phase 5 serves a rank's first expert, 4 its first two, and 0 all of them.
#pragma once

#include "core/portable.h"

namespace megamoe {

constexpr int kFirstPhase = 5;
constexpr int kOwnTokensPhase = kFirstPhase + 1;  // A shared expert's rows need nothing from a peer.

MEGAMOE_INLINE int phase_of_expert(int local_expert) { return greater(kFirstPhase - bit_width(local_expert), 0); }

}  // namespace megamoe
