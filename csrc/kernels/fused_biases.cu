// The build for calls with a bias, which the others do not pay for.
#include "kernels/fused.cuh"

namespace megamoe::kernels {

void preload_fused_with_biases() { preload(mega_moe_kernel<true, NoRecorder>, sm90::kSharedBytes); }

void launch_with_biases(const Rank& rank, const FusedCall& call, cudaStream_t stream) {
  launch_fused<true, NoRecorder>(rank, call, stream);
}

}  // namespace megamoe::kernels
