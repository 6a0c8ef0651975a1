#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_mxfp4_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kMxfp4Bf16 | kBiases>>());
}
