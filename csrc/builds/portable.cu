// There are few builds, since each is compiled for three architectures.
#include "arch/portable/main_loop.cuh"
#include "kernels/fused/kernel.cuh"
#include "kernels/gemm.cuh"

namespace megamoe::kernels {

const KernelSet& portable_kernels() {
  using Usual = gemm::Build<portable::MainLoop, kAllFeatures & ~kTimeline>;
  using General = gemm::Build<portable::MainLoop, kAllFeatures>;
  static const KernelSet kernels{{fused_kernel<Usual>(), fused_kernel<General>()},
                                 {gemm_kernel<Usual>()},
                                 portable::MainLoop::kLeastSharedBytes,
                                 gemm::kMostSharedBytes};
  return kernels;
}

}  // namespace megamoe::kernels
