#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_nvfp4(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kNvfp4 | kBf16 | kSharedExpert>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kNvfp4>>());
}
