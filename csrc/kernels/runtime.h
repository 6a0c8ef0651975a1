// Errors and the current device, in the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace megamoe::kernels {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("megamoe could not ") + action + ": " + cudaGetErrorString(status));
}

// Found at run time, so that the module loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr int kInterfaceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault), "reach the driver");
  if (!function) throw std::runtime_error(std::string("megamoe could not find ") + name + " in the driver");
  return reinterpret_cast<Function*>(function);
}

// It puts back the thread's context, not its device. A thread with no context is said to be on device 0, and
// selecting that would create a context there, of several hundred MB, in every rank.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int current;
    check(cudaGetDevice(&current), "query the current GPU");
    if (current == device) return;
    static const auto get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    static const auto set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    get_context(&previous_);
    check(cudaSetDevice(device), "select the GPU");
    restore_ = set_context;
  }
  ~DeviceGuard() {
    if (restore_) restore_(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
  decltype(cuCtxSetCurrent)* restore_ = nullptr;
};

}  // namespace megamoe::kernels
