#include "builds/portable.cuh"

void megamoe::kernels::add_portable_any_fp8(KernelSet& set) {
  set.fused.push_back(fused_kernel<PortableBuild<kAnyForFp8 | kAllOptions, 0>>());
  set.gemm.push_back(gemm_kernel<PortableBuild<kAnyForFp8 | kBiases, 0>>());
}
