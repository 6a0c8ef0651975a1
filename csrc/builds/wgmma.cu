#include "builds/wgmma.cuh"
#include "kernels/gemm.cuh"

namespace megamoe::kernels {

const KernelSet& wgmma_kernels() {
  static const KernelSet kernels{
      {fused_kernel<Mxfp4Build>(), fused_kernel<BiasesBuild>(), fused_kernel<BlockFp8Build>(),
       fused_kernel<SharedBuild>(), fused_kernel<GeneralBuild>()},
      {gemm_kernel<Mxfp4Build>(), gemm_kernel<BiasesBuild>(), gemm_kernel<BlockFp8Build>(),
       gemm_kernel<WgmmaBuild<kBlockFp8 | kBiases>>()},
      sm90::MainLoop::kLeastSharedBytes,
      gemm::kMostSharedBytes};
  return kernels;
}

}  // namespace megamoe::kernels
