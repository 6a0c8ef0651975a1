// The relay on a GPU, as a library of its own, because NVSHMEM's device code must be linked with -rdc.
// One block is enough, since the network card reads the rows itself. So its warps always run at once.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/memory_model.cuh"
#include "relay/relay.h"

namespace megamoe::relay {

// A partner is named by its PE.
struct NvshmemLink {
  const Call& call;

  MEGAMOE_DEVICE void put(void* to, const void* from, size_t num_bytes, int hop) const {
    nvshmemx_putmem_nbi_warp(to, from, num_bytes, call.partners[hop]);
  }
  MEGAMOE_DEVICE void add(uint64_t* signal, int hop) const {
    nvshmemx_signal_op(signal, 1, NVSHMEM_SIGNAL_ADD, call.partners[hop]);
  }
  MEGAMOE_DEVICE void set(uint64_t* signal, uint64_t value, int hop) const {
    nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, call.partners[hop]);
  }
  MEGAMOE_DEVICE static void fence() { nvshmem_fence(); }
  MEGAMOE_DEVICE static void quiet() { nvshmem_quiet(); }
  MEGAMOE_DEVICE static void idle() {}

  // Unlike a fetch, a test also makes what arrived before the signal visible.
  MEGAMOE_DEVICE static bool has_reached(uint64_t* signal, uint64_t value) {
    return nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, value) && (ptx::fence_sys(), true);
  }
  MEGAMOE_DEVICE static uint64_t fetch(uint64_t* signal) { return nvshmem_signal_fetch(signal); }
  MEGAMOE_DEVICE static uint64_t exchange(uint64_t* word, uint64_t value) {
    return atomicExch(reinterpret_cast<unsigned long long*>(word), value);
  }
};

__global__ void __launch_bounds__(kMaxTeams* kWarpThreads) relay_kernel(const __grid_constant__ Call call) {
  if (call.layout.num_nodes == 0) return;  // at set-up
  run_team<DeviceMemory, WarpTeam>(call, NvshmemLink{call}, warp_index(), kMaxTeams);
}

const char* describe(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

const char* launch(const Call& call, cudaStream_t stream) {
  relay_kernel<<<1, kMaxTeams * kWarpThreads, 0, stream>>>(call);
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
  // The free SM may have to share its neighbour's split between L1 and shared memory, which is the fused kernel's.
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
