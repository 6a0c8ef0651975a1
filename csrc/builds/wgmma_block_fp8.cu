#include "builds/wgmma.cuh"

void megamoe::kernels::add_wgmma_block_fp8(KernelSet& set) {
  set.fused.push_back(fused_kernel<WgmmaBuild<kBlockFp8>>());
  set.gemm.push_back(gemm_kernel<WgmmaBuild<kBlockFp8>>());
}
