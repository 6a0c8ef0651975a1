#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_row_fp8_bf16(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kRowFp8Bf16>>());
}
