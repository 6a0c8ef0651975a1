// The encodings and options that published models use come first. The `any` builds serve the rest, with few widths.
#include "arch/sm90/main_loop.cuh"
#include "builds/table.h"

namespace megamoe::kernels {

const KernelSet& wgmma_kernels() {
  static const KernelSet kernels = [] {
    KernelSet set{.least_shared_bytes = sm90::MainLoop::kLeastSharedBytes, .most_shared_bytes = gemm::kMostSharedBytes};
    for (AddBuilds* add :
         {add_wgmma_mxfp4, add_wgmma_mxfp4_biases, add_wgmma_block_fp8, add_wgmma_mxfp4_shared, add_wgmma_mxfp4_options,
          add_wgmma_row_fp8, add_wgmma_mxfp8, add_wgmma_any_fp8, add_wgmma_bf16, add_wgmma_int4, add_wgmma_nvfp4,
          add_wgmma_mxfp4_bf16, add_wgmma_mxfp8_bf16, add_wgmma_row_fp8_bf16, add_wgmma_any_bf16, add_wgmma_training})
      add(set);
    return set;
  }();
  return kernels;
}

}  // namespace megamoe::kernels
