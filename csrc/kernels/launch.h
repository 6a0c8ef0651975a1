// Each kernel's launcher, for kernels/backend.cu.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/calls.h"

namespace megamoe::kernels {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("megamoe could not ") + action + ": " + cudaGetErrorString(status));
}

// Also loads the kernel. Loading can wait for the device, so it must not happen between two ranks' launches.
template <class Kernel>
void preload(Kernel kernel, int shared_bytes = 0) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "load its kernels");
}

void preload_fused();
void preload_fused_with_biases();
void preload_fused_with_timeline();
void preload_gemm();
void preload_exchange();
void preload_rows();

void launch(const Rank&, const GreetCall&, cudaStream_t);
void launch(const Rank&, const FusedCall&, cudaStream_t);
void launch_with_biases(const Rank&, const FusedCall&, cudaStream_t);
void launch_with_timeline(const Rank&, const FusedCall&, cudaStream_t);
void launch(const Rank&, const DispatchCall&, cudaStream_t);
void launch(const Rank&, const CombineCall&, cudaStream_t);
void launch(const GemmCall&, cudaStream_t);
void launch(const PackCall&, cudaStream_t);
void launch(const MapCall&, cudaStream_t);
void launch(const StageCall&, cudaStream_t);
void launch(const SwigluCall&, cudaStream_t);

}  // namespace megamoe::kernels
