#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_mxfp4_options(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kMxfp4 | kBlockFp8 | kAllOptions>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kBlockFp8 | kBiases>>());
}
