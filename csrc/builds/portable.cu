// There are few builds, since each is compiled for three architectures.
#include "arch/portable/main_loop.cuh"
#include "builds/table.h"

namespace megamoe::kernels {

const KernelSet& portable_kernels() {
  static const KernelSet kernels = [] {
    KernelSet set{.least_shared_bytes = portable::MainLoop::kLeastSharedBytes,
                  .most_shared_bytes = gemm::kMostSharedBytes};
    for (AddBuilds* add : {add_portable_fp8, add_portable_any_fp8, add_portable_any_bf16}) add(set);
    return set;
  }();
  return kernels;
}

}  // namespace megamoe::kernels
