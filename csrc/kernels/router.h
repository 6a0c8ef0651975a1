// The launcher of the router's kernels.
#pragma once

#include "kernels/launch.h"
#include "router/call.h"

namespace megamoe::kernels {

void preload_router();

void launch(const router::Call&, cudaStream_t);

}  // namespace megamoe::kernels
