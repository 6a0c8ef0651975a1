// A ring of equal stages, for the GEMMs that have one shape of tile. It lies at the start of shared memory.
#pragma once

#include "gemm/pipeline.cuh"

namespace megamoe::gemm {

template <uint32_t kStages, uint32_t kStageBytes>
class FixedRing {
  using Barriers = BarrierRing<kStages>;
  struct Storage {
    typename Barriers::Storage loaded, consumed;
    uint32_t timeout;
  };

 public:
  static constexpr uint32_t kSharedBytes = 2 * kStageAlignment + kStages * kStageBytes;

  MEGAMOE_DEVICE explicit FixedRing(uint32_t memory)
      : storage_(memory), first_(round_up<uint32_t>(memory + sizeof(Storage), kStageAlignment)) {}

  // One thread calls this, and then the block synchronizes.
  MEGAMOE_DEVICE void init(int num_loaders, int num_consumers) const {
    for (uint32_t slot = 0; slot < kStages; ++slot) {
      ptx::mbarrier_init(loaded().at(slot), num_loaders);
      ptx::mbarrier_init(consumed().at(slot), num_consumers);
    }
    // Over a minute. Nothing here waits on another block, so only a bug can use it up.
    *ptx::shared_pointer<uint32_t>(timeout()) = 20;
  }

  MEGAMOE_DEVICE Barriers loaded() const { return {storage_ + uint32_t(offsetof(Storage, loaded)), timeout()}; }
  MEGAMOE_DEVICE Barriers consumed() const { return {storage_ + uint32_t(offsetof(Storage, consumed)), timeout()}; }
  MEGAMOE_DEVICE uint32_t stage(uint32_t count) const { return first_ + count % kStages * kStageBytes; }
  MEGAMOE_DEVICE uint32_t end() const { return first_ + kStages * kStageBytes; }

  MEGAMOE_DEVICE void await_room(uint32_t count) const {
    if (count >= kStages) consumed().await(count - kStages);
  }

 private:
  MEGAMOE_DEVICE uint32_t timeout() const { return storage_ + offsetof(Storage, timeout); }

  uint32_t storage_, first_;
};

}  // namespace megamoe::gemm
