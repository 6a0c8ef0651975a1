#include <mutex>
#include <set>

#include "kernels/backend.h"
#include "kernels/launch.h"

namespace megamoe::kernels {
namespace {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "query the current GPU");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the GPU");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

void preload_once(int device) {
  static std::mutex mutex;
  static std::set<int> loaded;
  const std::lock_guard lock(mutex);
  if (loaded.contains(device)) return;
  const DeviceGuard guard(device);
  preload_fused();
  preload_fused_with_biases();
  preload_fused_with_timeline();
  preload_gemm();
  preload_exchange();
  preload_rows();
  loaded.insert(device);
}

class HopperBackend final : public Backend {
 public:
  HopperBackend(int device, cudaStream_t stream) : device_(device), stream_(stream) { preload_once(device); }

  void pack(const PackCall& call) const override { run(call); }
  void map_experts(const MapCall& call) const override { run(call); }
  void greet(const Rank& rank, const GreetCall& call) const override { run(rank, call); }
  void fused(const Rank& rank, const FusedCall& call) const override { run(rank, call); }
  void dispatch(const Rank& rank, const DispatchCall& call) const override { run(rank, call); }
  void stage(const StageCall& call) const override { run(call); }
  void gemm(const GemmCall& call) const override { run(call); }
  void swiglu(const SwigluCall& call) const override { run(call); }
  void combine(const Rank& rank, const CombineCall& call) const override { run(rank, call); }

 private:
  template <class... Arguments>
  void run(const Arguments&... arguments) const {
    const DeviceGuard guard(device_);
    launch(arguments..., stream_);
    check(cudaGetLastError(), "launch a kernel");
  }

  int device_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, uintptr_t stream) {
  return std::make_unique<HopperBackend>(device, reinterpret_cast<cudaStream_t>(stream));
}

}  // namespace megamoe::kernels
