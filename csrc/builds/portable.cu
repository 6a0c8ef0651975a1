// One build of each kernel serves every call, since it is compiled for three architectures.
#include "kernels/fused.cuh"
#include "kernels/gemm.cuh"
#include "mma/main_loop.cuh"

namespace megamoe::kernels {

const KernelSet& portable_kernels() {
  using Build = gemm::Build<mma::MainLoop, kAllFeatures>;
  static const KernelSet kernels{
      {fused_kernel<Build>()}, {gemm_kernel<Build>()}, mma::MainLoop::kLeastSharedBytes, gemm::kMostSharedBytes};
  return kernels;
}

}  // namespace megamoe::kernels
