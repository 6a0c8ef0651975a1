#include "builds/portable.cuh"

void megamoe::kernels::add_portable_any_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<PortableBuild<kAnyForBf16 | kAllOptions, 0>>());
  set.gemm.push_back(gemm_kernel<PortableBuild<kAnyForBf16 | kBiases, 0>>());
  set.gemm.push_back(gemm_kernel<PortableBuild<kTransposedBf16, 0>>());
}
