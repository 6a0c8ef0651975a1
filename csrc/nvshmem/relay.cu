// The relay on a GPU, as a library of its own, because NVSHMEM's device code must be linked with -rdc.
// A team is a warp. The rank's kernel leaves an SM free for each block, so they all run at once.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/memory_model.cuh"
#include "ptx/copy.cuh"
#include "relay/relay.h"

namespace megamoe::relay {

// A partner is named by its PE.
struct NvshmemLink {
  const Call& call;

  MEGAMOE_DEVICE void put(void* to, const void* from, size_t num_bytes, int hop) const {
    // A put that is a copy has one load a lane in flight, and L2 answers twice as fast as HBM.
    if (WarpTeam().lane() == 0 && (uintptr_t(from) | num_bytes) % 16 == 0) ptx::bulk_prefetch(from, num_bytes);
    nvshmemx_putmem_nbi_warp(to, from, num_bytes, call.partners[hop]);
  }
  MEGAMOE_DEVICE void put_with_signal(void* to, const void* from, size_t num_bytes, uint64_t* signal, uint64_t value,
                                      int hop) const {
    nvshmemx_putmem_signal_nbi_warp(to, from, num_bytes, signal, value, NVSHMEM_SIGNAL_SET, call.partners[hop]);
  }
  MEGAMOE_DEVICE void signal(uint64_t* signal, uint64_t value, int hop) const {
    nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, call.partners[hop]);
  }
  MEGAMOE_DEVICE void alert(uint64_t* word, uint64_t value, int hop) const { signal(word, value, hop); }
  MEGAMOE_DEVICE static void fence() { nvshmem_fence(); }
  MEGAMOE_DEVICE static void quiet() { nvshmem_quiet(); }
  MEGAMOE_DEVICE static void idle() {}

  // Unlike a fetch, a test also makes what arrived before the signal visible.
  MEGAMOE_DEVICE static bool have_reached(uint64_t* signals, int count, uint64_t value) {
    return nvshmem_uint64_test_all(signals, count, nullptr, NVSHMEM_CMP_GE, value);
  }
  MEGAMOE_DEVICE static uint64_t fetch(uint64_t* signal) { return nvshmem_signal_fetch(signal); }
};

__global__ void __launch_bounds__(kTeamsPerBlock* kWarpThreads) relay_kernel(const __grid_constant__ Call call) {
  const int team = blockIdx.x * kTeamsPerBlock + warp_index();
  if (team < call.num_teams) run_team<DeviceMemory, WarpTeam>(call, NvshmemLink{call}, team);
}

const char* describe(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

const char* launch(const Call& call, cudaStream_t stream) {
  const int num_blocks = greater(ceil_div(call.num_teams, kTeamsPerBlock), 1);  // Set-up's call has no teams.
  relay_kernel<<<num_blocks, kTeamsPerBlock * kWarpThreads, 0, stream>>>(call);
  return describe(cudaGetLastError());
}

}  // namespace megamoe::relay

// Each returns what went wrong, or null. The rank's GPU must be the current one.
#define MEGAMOE_EXPORT extern "C" __attribute__((visibility("default")))

// Every PE calls it once, after NVSHMEM's host library has been started. It gives this library's device code its
// state, and runs the kernel once. A first launch can wait for the device, where a call would be waiting for it.
MEGAMOE_EXPORT const char* megamoe_relay_start(nvshmemx_init_attr_t* attributes) {
  if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, attributes)) return "NVSHMEM refused its device code";
  using namespace megamoe::relay;
  // A free SM may have to share its neighbour's split between L1 and shared memory, which is the fused kernel's.
  const char* problem = describe(cudaFuncSetAttribute(relay_kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                                      cudaSharedmemCarveoutMaxShared));
  problem = problem ? problem : launch({}, nullptr);
  return problem ? problem : describe(cudaStreamSynchronize(nullptr));
}

MEGAMOE_EXPORT const char* megamoe_relay_launch(const char* bytes, size_t num_bytes, cudaStream_t stream) {
  using namespace megamoe;
  relay::Call call;
  if (num_bytes != sizeof(call)) return "it is from another build of megamoe";
  memcpy(&call, bytes, sizeof(call));
  return relay::launch(call, stream);
}
