// The launcher of the router's kernels.
#pragma once

#include "kernels/launch.h"
#include "router/call.h"

namespace megamoe::kernels {

void preload_router();
void preload_wgmma_logits();

// Returns false, and launches nothing, for a call that it does not suit.
using LaunchLogits = bool(const router::Call&, cudaStream_t);
LaunchLogits launch_wgmma_logits;

// `preferred` may be null.
void launch(const router::Call&, LaunchLogits* preferred, cudaStream_t);

}  // namespace megamoe::kernels
