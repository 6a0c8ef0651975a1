// What each build on wgmma needs. Each has a file of its own, so that they compile side by side.
#pragma once

#include "arch/sm90/main_loop.cuh"
#include "builds/encodings.h"
#include "builds/table.h"
#include "kernels/fused/kernel.cuh"
#include "kernels/gemm.cuh"

namespace megamoe::kernels {

template <Features kFeatures, Features kTuned = kFeatures>
using WgmmaBuild = gemm::Build<sm90::MainLoop, kFeatures, kTuned>;

}  // namespace megamoe::kernels
