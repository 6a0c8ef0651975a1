#include "builds/portable.cuh"

void megamoe::kernels::add_portable_fp8(KernelSet& set) {
  set.fused.push_back(fused_kernel<PortableBuild<kMxfp4 | kBlockFp8 | kBiases | kSharedExpert>>());
  set.gemm.push_back(gemm_kernel<PortableBuild<kMxfp4 | kBlockFp8 | kBiases>>());
}
