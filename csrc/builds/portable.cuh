// What each build on mma.sync needs. Each has a file of its own, so that they compile side by side.
#pragma once

#include "arch/portable/main_loop.cuh"
#include "builds/encodings.h"
#include "builds/table.h"
#include "kernels/fused/kernel.cuh"
#include "kernels/gemm.cuh"

namespace megamoe::kernels {

template <Features kFeatures, Features kTuned = kFeatures>
using PortableBuild = gemm::Build<portable::MainLoop, kFeatures, kTuned>;

}  // namespace megamoe::kernels
