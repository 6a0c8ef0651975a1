// The fused kernel's builds on wgmma. Each has a file of its own, so that they compile side by side.
#pragma once

#include "arch/sm90/main_loop.cuh"
#include "kernels/fused/kernel.cuh"

namespace megamoe::kernels {

constexpr Features kMxfp4 = feature_of(Mxfp4::kId), kBlockFp8 = feature_of(BlockFp8::kId);

template <Features kFeatures>
using WgmmaBuild = gemm::Build<sm90::MainLoop, kFeatures>;

using Mxfp4Build = WgmmaBuild<kMxfp4>;
using BiasesBuild = WgmmaBuild<kMxfp4 | kBiases>;
using BlockFp8Build = WgmmaBuild<kBlockFp8>;
using SharedBuild = WgmmaBuild<kMxfp4 | kBlockFp8 | kSharedExpert>;
using GeneralBuild = WgmmaBuild<kAllFeatures>;

extern template FusedKernel fused_kernel<Mxfp4Build>();
extern template FusedKernel fused_kernel<BiasesBuild>();
extern template FusedKernel fused_kernel<BlockFp8Build>();
extern template FusedKernel fused_kernel<SharedBuild>();
extern template FusedKernel fused_kernel<GeneralBuild>();

}  // namespace megamoe::kernels
