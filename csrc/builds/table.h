// Each file of builds adds its kernels to a set.
#pragma once

#include "kernels/launch.h"

namespace megamoe::kernels {

using AddBuilds = void(KernelSet&);

AddBuilds add_wgmma_mxfp4, add_wgmma_mxfp4_biases, add_wgmma_block_fp8, add_wgmma_mxfp4_shared, add_wgmma_mxfp4_options,
    add_wgmma_row_fp8, add_wgmma_mxfp8, add_wgmma_any_fp8, add_wgmma_bf16, add_wgmma_int4, add_wgmma_nvfp4,
    add_wgmma_mxfp4_bf16, add_wgmma_mxfp8_bf16, add_wgmma_row_fp8_bf16, add_wgmma_any_bf16, add_wgmma_training;
AddBuilds add_portable_fp8, add_portable_any_fp8, add_portable_any_bf16;

}  // namespace megamoe::kernels
