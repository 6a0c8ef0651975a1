// Stands for the runtime of CUDA 12 or later, whose cudaSetDevice creates a context.
#pragma once

#include <string_view>

#include "cuda.h"

enum cudaError_t { cudaSuccess };
constexpr int cudaEnableDefault = 0;

inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetDevice(int* device) { return *device = current_context ? *current_context : 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  return current_context = &*gpus_with_context.insert(device).first, cudaSuccess;
}
inline cudaError_t cudaGetDriverEntryPointByVersion(std::string_view name, void** function, int, int) {
  return *function = name == "cuCtxGetCurrent" ? (void*)cuCtxGetCurrent : (void*)cuCtxSetCurrent, cudaSuccess;
}
