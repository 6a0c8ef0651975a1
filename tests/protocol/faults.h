// Random delays, and optionally one fault, at the protocol's atomics. The code under test is not changed: the linker
// sends its calls of ThreadSanitizer's atomics through faults.cpp.
#pragma once

#include <string>

#include "core/rank.h"

namespace faults {

// `fault` is "release", "acquire", "wait" or empty, and `word` names the flag or counter.
void inject(const std::string& fault, const std::string& word, unsigned seed);

// Each rank, before any call.
void watch(const megamoe::Rank& rank);

// Before each call, so that a dropped wait can be shown the value that it is waiting for.
void announce(const megamoe::Rank& rank, megamoe::CallKind kind);

}  // namespace faults
