// Launches a kernel, perhaps while the one before it in the stream still runs.
#pragma once

#include "kernels/launch.h"

namespace megamoe::kernels {

struct Grid {
  dim3 blocks;
  int num_threads;
  size_t shared_bytes;
};

// A kernel that starts early must call ptx::await_last_kernel() before it touches memory that the last one may use.
enum class Start { kAfterTheLast, kEarly };

template <class... Arguments>
void enqueue(void (*kernel)(Arguments...), const Grid& grid, Start start, cudaStream_t stream,
             const Arguments&... arguments) {
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.num_threads), grid.shared_bytes, stream,
                                  &early,      start == Start::kEarly};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace megamoe::kernels
