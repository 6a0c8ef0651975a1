#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kBf16 | kSharedExpert>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kBf16>>());
}
