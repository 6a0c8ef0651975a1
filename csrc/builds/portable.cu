// There are few builds, since each is compiled for three architectures.
#include "kernels/fused.cuh"
#include "kernels/gemm.cuh"
#include "mma/main_loop.cuh"

namespace megamoe::kernels {

const KernelSet& portable_kernels() {
  using Usual = gemm::Build<mma::MainLoop, kAllFeatures & ~kTimeline>;
  using General = gemm::Build<mma::MainLoop, kAllFeatures>;
  static const KernelSet kernels{{fused_kernel<Usual>(), fused_kernel<General>()},
                                 {gemm_kernel<Usual>()},
                                 mma::MainLoop::kLeastSharedBytes,
                                 gemm::kMostSharedBytes};
  return kernels;
}

}  // namespace megamoe::kernels
