// Small helpers that compile for the host and the device.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MEGAMOE_INLINE __host__ __device__ __forceinline__
#define MEGAMOE_DEVICE __device__ __forceinline__
// For a lambda around the main loops. Left to the optimizer, it takes many minutes to compile.
#define MEGAMOE_INLINED __attribute__((always_inline))
#else
#define MEGAMOE_INLINE inline
#endif

// For short loops that run once a call: on the GPU, fetching cold instructions costs more than looping.
#ifdef __CUDA_ARCH__
#define MEGAMOE_ROLLED _Pragma("unroll 1")
#define MEGAMOE_UNROLLED_4 _Pragma("unroll 4")
#define MEGAMOE_UNROLLED _Pragma("unroll 8")  // for copies, to keep loads in flight
#else
#define MEGAMOE_ROLLED
#define MEGAMOE_UNROLLED_4
#define MEGAMOE_UNROLLED
#endif

namespace megamoe {

using Bf16 = uint16_t;
using Fp8 = uint8_t;  // E4M3, finite or NaN

template <class T>
MEGAMOE_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MEGAMOE_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
MEGAMOE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MEGAMOE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MEGAMOE_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

MEGAMOE_INLINE int bit_width(uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return std::bit_width(value);
#endif
}

template <class To, class From>
MEGAMOE_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace megamoe
