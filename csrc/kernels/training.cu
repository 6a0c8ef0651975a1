// The two kernels that the backward pass adds to the unfused path's.
#include "device/warp_sum.cuh"
#include "kernels/each_row.cuh"
#include "kernels/training.h"
#include "kernels/training/portable_gradient.cuh"
#include "training/activation_gradient.h"

namespace megamoe::kernels {

using namespace training;

extern __shared__ uint4 training_memory[];

__global__ void __launch_bounds__(kRowThreads, 4)
    activation_gradient_kernel(const __grid_constant__ ActivationGradientCall call) {
  const SummingWarp warp;
  with_function<Math>(call.activation, [&](auto function) {
    for_each_row(call.experts.end(), [&](int row) {
      const float sum = warp.sum(ActivationGradient(call, row).run(warp, function));
      if (warp.lane() == 0) call.routing_gradient[row] = sum;
    });
  });
}

__global__ void __launch_bounds__(PortableGradient::kThreads)
    weight_gradient_kernel(const __grid_constant__ WeightGradientCall call) {
  PortableGradient(call, __cvta_generic_to_shared(training_memory), blockIdx.y, blockIdx.x).run();
}

void preload_training() {
  preload(activation_gradient_kernel, 0);
  preload(weight_gradient_kernel, PortableGradient::kSharedBytes);
}

void launch(const ActivationGradientCall& call, cudaStream_t stream) {
  const cudaLaunchConfig_t config{dim3(grid_for(call.experts.max_rows)), dim3(kRowThreads), 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, activation_gradient_kernel, call), "launch the activation's gradient");
}

void launch(const WeightGradientCall& call, cudaStream_t stream) {
  using Block = PortableGradient;
  const dim3 grid(GradientTile::count(call), call.experts.num_experts);
  const cudaLaunchConfig_t config{grid, dim3(Block::kThreads), Block::kSharedBytes, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, weight_gradient_kernel, call), "launch a weight gradient");
}

}  // namespace megamoe::kernels
