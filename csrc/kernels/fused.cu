#include "kernels/fused.cuh"

namespace megamoe::kernels {

void preload_fused() { preload(mega_moe_kernel<false, NoRecorder>, sm90::kSharedBytes); }

void launch(const Rank& rank, const FusedCall& call, cudaStream_t stream) {
  if (call.timeline.marks) return launch_with_timeline(rank, call, stream);
  if (call.has_biases()) return launch_with_biases(rank, call, stream);
  launch_fused<false, NoRecorder>(rank, call, stream);
}

}  // namespace megamoe::kernels
