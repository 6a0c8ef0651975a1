#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_mxfp8_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kMxfp8Bf16>>());
}
