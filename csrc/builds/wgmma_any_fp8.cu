#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_any_fp8(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kAnyForFp8 | kAllOptions, 0>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kAnyForFp8 | kBiases, 0>>());
}
