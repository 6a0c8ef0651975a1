// Each kernel's launcher, for kernels/backend.cu.
#pragma once

#include <vector>

#include "core/features.h"
#include "kernels/runtime.h"
#include "training/calls.h"

namespace megamoe::kernels {

// Also loads the kernel. Loading can wait for the device, so it must not happen between two ranks' launches.
template <class Kernel>
void preload(Kernel kernel, int shared_bytes = 0) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "load its kernels");
}

// One build of a kernel that has a main loop.
template <class... Arguments>
struct BuiltKernel {
  void (*function)(Arguments...);
  Features features;
  int num_threads;
};

using FusedKernel = BuiltKernel<Rank, FusedCall>;
using GemmKernel = BuiltKernel<GemmCall>;

// The builds on one main loop. A call runs the first that has all its features.
struct KernelSet {
  std::vector<FusedKernel> fused;
  std::vector<GemmKernel> gemm;
  BuiltKernel<training::WeightGradientCall> weight_gradient;  // If there is none, the portable one runs.
  int least_shared_bytes, most_shared_bytes;
};

const KernelSet& wgmma_kernels();
const KernelSet& portable_kernels();

void preload_exchange();
void preload_rows();

void launch(const Rank&, const HandshakeCall&, cudaStream_t);
void launch(const Rank&, const DispatchCall&, cudaStream_t);
void launch(const Rank&, const CombineCall&, cudaStream_t);
void launch(const PackCall&, cudaStream_t);
void launch(const MapCall&, cudaStream_t);
void launch(const PlaceCall&, cudaStream_t);
void launch(const StageCall&, cudaStream_t);
void launch(const SwigluCall&, cudaStream_t);

}  // namespace megamoe::kernels
