#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_any_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kAnyForBf16 | kAllOptions, 0>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kAnyForBf16 | kBiases, 0>>());
}
