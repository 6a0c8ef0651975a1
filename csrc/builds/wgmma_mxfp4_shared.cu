#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_mxfp4_shared(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kMxfp4 | kBlockFp8 | kSharedExpert>>());
}
