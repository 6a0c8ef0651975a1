#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "kernels/backend.h"
#include "kernels/enqueue.h"
#include "kernels/messages.h"
#include "kernels/plan_prefetch.h"
#include "kernels/router.h"
#include "kernels/tensor_map.h"
#include "kernels/training.h"
#include "kernels/turns.h"

namespace megamoe::kernels {
namespace {

// What the device offers, within `limit` and what the main loop can use.
int choose_shared_bytes(int device, const KernelSet& kernels, int limit) {
  int offered;
  check(cudaDeviceGetAttribute(&offered, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "query the GPU");
  const int bytes = std::min({offered, limit, kernels.most_shared_bytes});
  if (bytes < kernels.least_shared_bytes)
    throw std::invalid_argument(
        "a block may have " + std::to_string(bytes) + " bytes of shared memory, and this back end needs " +
        std::to_string(kernels.least_shared_bytes) + "; use the portable one, or raise the limit");
  return bytes;
}

bool has_wgmma(const KernelSet& kernels) { return &kernels == &wgmma_kernels(); }

void preload_once(int device, const KernelSet& kernels) {
  static std::mutex mutex;
  static std::set<std::pair<int, const KernelSet*>> loaded;
  const std::lock_guard lock(mutex);
  if (loaded.contains({device, &kernels})) return;
  const DeviceGuard guard(device);
  const int shared_bytes = choose_shared_bytes(device, kernels, INT32_MAX);
  for (const FusedKernel& kernel : kernels.fused) preload(kernel.function, shared_bytes);
  for (const GemmKernel& kernel : kernels.gemm) preload(kernel.function, shared_bytes);
  if (kernels.weight_gradient.function) preload(kernels.weight_gradient.function, shared_bytes);
  preload_exchange();
  preload_rows();
  preload_messages();
  preload_router();
  if (has_wgmma(kernels)) preload_wgmma_logits();
  preload_training();
  loaded.insert({device, &kernels});
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, cudaStream_t stream, const KernelSet& kernels, int shared_bytes_limit)
      : device_(device),
        stream_(stream),
        kernels_(kernels),
        shared_bytes_(choose_shared_bytes(device, kernels, shared_bytes_limit)) {
    preload_once(device, kernels);
  }

  void pack(const PackCall& call) const override { run(call); }
  void route(const router::Call& call) const override {
    run(call, has_wgmma(kernels_) ? launch_wgmma_logits : nullptr);
  }
  void map_experts(const MapCall& call) const override { run(call); }
  void place_experts(const PlaceCall& call) const override { run(call); }
  void take_turn() const override {
    thread_local std::map<int, Turns> by_device;
    const DeviceGuard guard(device_);
    by_device[device_].take(stream_);
  }
  void handshake(const Rank& rank, const HandshakeCall& call) const override { run(rank, call); }
  void fused(const Rank& rank, const FusedCall& call) const override {
    const DeviceGuard guard(device_);
    FusedCall described = call;
    for (const bool is_shared : {false, true})
      for (const Layer layer : {Layer::kUp, Layer::kDown})
        describe(call.weights(layer, is_shared), is_shared ? 1 : rank.shape.local_experts,
                 described.maps[is_shared][int(layer)]);
    described.prefetch = plan_prefetch(call, rank);
    run_build(kernels_.fused, features_of(call), rank.num_workers, Start::kEarly, rank, described);
  }
  void dispatch(const Rank& rank, const DispatchCall& call) const override { run(rank, call); }
  void stage(const StageCall& call) const override { run(call); }
  void gemm(const GemmCall& call) const override {
    const DeviceGuard guard(device_);
    GemmCall described = call;
    describe(call.weights, call.grouping.num_experts, described.map);
    run_build(kernels_.gemm, features_of(call.weights), call.num_workers, Start::kAfterTheLast, described);
  }
  void swiglu(const SwigluCall& call) const override { run(call); }
  void combine(const Rank& rank, const CombineCall& call) const override { run(rank, call); }
  void activation_gradient(const training::ActivationGradientCall& call) const override { run(call); }
  void weight_gradient(const training::WeightGradientCall& call) const override {
    const auto& build = kernels_.weight_gradient;
    if (!build.function) return run(call);
    const DeviceGuard guard(device_);
    enqueue(build.function, {call.num_workers, build.num_threads, size_t(shared_bytes_)}, Start::kAfterTheLast, stream_,
            call);
  }

  void plan(const PlanCall& call) const override { run(call); }
  void write_lines(const WriteLinesCall& call) const override { run(call); }
  void read_lines(const ReadLinesCall& call) const override { run(call); }
  void reply(const ReplyCall& call) const override { run(call); }
  void sum_replies(const SumRepliesCall& call) const override { run(call); }
  void count(const CountCall& call) const override { run(call); }
  void fill_nan_if(const FillNanCall& call) const override { run(call); }

 private:
  template <class... Arguments>
  void run(const Arguments&... arguments) const {
    const DeviceGuard guard(device_);
    launch(arguments..., stream_);
    check(cudaGetLastError(), "launch a kernel");
  }

  template <class... Arguments>
  void run_build(const std::vector<BuiltKernel<Arguments...>>& builds, Features needed, int num_blocks, Start start,
                 const Arguments&... arguments) const {
    const auto build = std::ranges::find_if(builds, [&](const auto& b) { return (needed & ~b.features) == 0; });
    if (build == builds.end())
      throw std::logic_error("megamoe has no kernel with features " + std::to_string(needed) + "; please report this");
    enqueue(build->function, {num_blocks, build->num_threads, size_t(shared_bytes_)}, start, stream_, arguments...);
  }

  int device_;
  cudaStream_t stream_;
  const KernelSet& kernels_;
  int shared_bytes_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, uintptr_t stream, bool portable, int shared_bytes_limit) {
  return std::make_unique<CudaBackend>(device, reinterpret_cast<cudaStream_t>(stream),
                                       portable ? portable_kernels() : wgmma_kernels(), shared_bytes_limit);
}

}  // namespace megamoe::kernels
