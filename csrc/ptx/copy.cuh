// Bulk copies, their fences, and shared-memory accesses by address.
#pragma once

#include "core/portable.h"

namespace megamoe::ptx {

MEGAMOE_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

MEGAMOE_DEVICE uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// sm_120 has only the first in hardware, and nvcc before 12.8 knows only the second.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define MEGAMOE_OWN_SHARED "shared::cta"
#else
#define MEGAMOE_OWN_SHARED "shared::cluster"
#endif

MEGAMOE_DEVICE void bulk_load(uint32_t to, const void* from, uint32_t num_bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk." MEGAMOE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(num_bytes), "r"(barrier)
               : "memory");
}

MEGAMOE_DEVICE void bulk_load(uint32_t to, const void* from, uint32_t num_bytes, uint32_t barrier, uint64_t policy) {
  asm volatile("cp.async.bulk." MEGAMOE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(num_bytes), "r"(barrier), "l"(policy)
               : "memory");
}

// A box of the four-dimensional tensor that `map` describes, from `k` in dimension 0 or 1 and `last` in 3.
template <int kDimension>
MEGAMOE_DEVICE void tensor_load(uint32_t to, const void* map, int k, int last, uint32_t barrier, uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.4d." MEGAMOE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
               "l"(map), "r"(kDimension == 0 ? k : 0), "r"(kDimension == 1 ? k : 0), "r"(0), "r"(last), "r"(barrier),
               "l"(policy)
               : "memory");
}

// The same for two dimensions.
MEGAMOE_DEVICE void matrix_load(uint32_t to, const void* map, int column, int row, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d." MEGAMOE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
               "l"(map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}

MEGAMOE_DEVICE void prefetch_tensor_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Bypasses L1.
MEGAMOE_DEVICE uint4 load_global(const uint4* from, uint64_t policy) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(policy)
               : "memory");
  return value;
}

// Predicated, because the compiler would put a branch around a store and the work on its address.
MEGAMOE_DEVICE void store_global_if(bool stores, void* to, uint4 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cg.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(int(stores)),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

MEGAMOE_DEVICE void store_global_if(bool stores, void* to, uint8_t value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cg.u8 [%1], %2;}" ::"r"(int(stores)), "l"(to),
               "r"(uint32_t(value))
               : "memory");
}

// Both are hints. The bulk one needs its address and size to be multiples of 16.
MEGAMOE_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
MEGAMOE_DEVICE void bulk_prefetch(const void* from, uint32_t num_bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(num_bytes));
}

// These order ordinary accesses with bulk copies of the same memory.
MEGAMOE_DEVICE void fence_proxy_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
MEGAMOE_DEVICE void fence_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

template <class T>
MEGAMOE_DEVICE T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <class T>
MEGAMOE_DEVICE T load_shared(uint32_t address) {
  return *shared_pointer<const T>(address);
}

// Sixteen bits, or `otherwise`. Predicated, because a branch between wgmma instructions would split their pipeline.
MEGAMOE_DEVICE uint32_t load_shared_if(bool loads, uint32_t address, uint32_t otherwise) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p ld.shared.u16 %0, [%2];}"
               : "+r"(otherwise)
               : "r"(int(loads)), "r"(address)
               : "memory");
  return otherwise;
}

// Loads four 8 x 8 matrices of 16-bit values. Each eight lanes give the rows' addresses of one.
MEGAMOE_DEVICE void load_matrices(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

MEGAMOE_DEVICE uint32_t dynamic_shared_bytes() {
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// Stores two 8 x 8 matrices of 16-bit values, transposed. Lanes 0 to 15 give the rows' addresses.
MEGAMOE_DEVICE void store_transposed(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

}  // namespace megamoe::ptx
