#include "builds/wgmma.cuh"

template megamoe::kernels::FusedKernel megamoe::kernels::fused_kernel<megamoe::kernels::BlockFp8Build>();
