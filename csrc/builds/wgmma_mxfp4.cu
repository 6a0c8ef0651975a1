#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_mxfp4(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kMxfp4>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kMxfp4>>());
}
