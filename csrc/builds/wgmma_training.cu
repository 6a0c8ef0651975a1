#include "builds/wgmma.cuh"
#include "kernels/training/wgmma_gradient.cuh"

namespace megamoe::kernels {

using training::WgmmaGradient;

__global__ void __launch_bounds__(WgmmaGradient::kThreads, 1)
    wgmma_gradient_kernel(const __grid_constant__ training::WeightGradientCall call) {
  extern __shared__ uint64_t gradient_memory[];
  WgmmaGradient(call, ptx::shared_address(gradient_memory)).run();
}

void add_wgmma_training(KernelSet& set) {
  static_assert(WgmmaGradient::kSharedBytes <= sm90::MainLoop::kLeastSharedBytes);
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kTransposedBf16>>());
  set.weight_gradient = {wgmma_gradient_kernel, 0, WgmmaGradient::kThreads};
}

}  // namespace megamoe::kernels
