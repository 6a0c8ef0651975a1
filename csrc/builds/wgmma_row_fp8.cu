#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_row_fp8(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kRowFp8 | kSharedExpert>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kRowFp8>>());
}
