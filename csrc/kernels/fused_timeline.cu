#include "kernels/fused.cuh"

namespace megamoe::kernels {

void preload_fused_with_timeline() { preload(mega_moe_kernel<true, TimelineRecorder>, sm90::kSharedBytes); }

void launch_with_timeline(const Rank& rank, const FusedCall& call, cudaStream_t stream) {
  launch_fused<true, TimelineRecorder>(rank, call, stream);
}

}  // namespace megamoe::kernels
