// Stands for CUDA, and for the wrappers of csrc/ptx/ that the router and the backward pass use, as the PTX manual
// describes them.
#pragma once

#include <deque>
#include <map>

#include "core/arithmetic.h"
#include "warps.h"

#define MEGAMOE_DEVICE inline
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)

struct float2 {
  float x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

namespace simulated {

constexpr size_t kSharedBytes = 100 << 10;
constexpr int kNanByte = 0xFF;  // in BF16 and in FP32

struct Copy {
  char* to;
  const void* from;
};

struct Gpu {
  char* shared;
  size_t shared_bytes;
  bool reversed;
  std::map<const void*, size_t> allowed_shared_bytes;
  std::map<unsigned, std::deque<std::vector<Copy>>> copy_groups;  // of each thread; the last is not yet committed
  std::vector<std::pair<const char*, const char*>> readable;

  char* at(uint32_t address, size_t num_bytes) {
    require(address % num_bytes == 0 && address + num_bytes <= shared_bytes, "an access must lie in shared memory");
    return shared + address;
  }
  std::deque<std::vector<Copy>>& own_copies() { return copy_groups.try_emplace(threadIdx.x, 1).first->second; }
};

inline Gpu gpu;

template <class T>
auto gather(const T& value) {
  return Block::current().gather(value);
}

inline int lane() { return threadIdx.x % kLanes; }

}  // namespace simulated

inline void __syncthreads() { simulated::Block::current().sync_block(); }
inline int atomicAdd(int* word, int value) { return (*word += value) - value; }  // One thread runs at a time.
inline uint32_t __cvta_generic_to_shared(const void*) { return 0; }
inline float __shfl_xor_sync(uint32_t, float value, int mask) {
  return simulated::gather(value)[simulated::lane() ^ mask];
}

namespace megamoe {

constexpr int kWarpThreads = simulated::kLanes;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

struct WarpTeam {
  static constexpr int kSize = kWarpThreads;
  int lane() const { return simulated::lane(); }
  void sync() const { simulated::gather(0); }
  int max(int value) const { return std::ranges::max(simulated::gather(value)); }
};

inline int warp_index() { return threadIdx.x / kWarpThreads; }

}  // namespace megamoe

namespace megamoe::ptx {

using simulated::gpu;

inline void let_next_kernel_start() {}
inline void await_last_kernel() {}

// The copy may happen at any time until it is awaited, so until then its target is neither the old value nor the new.
inline void copy_async(uint32_t to, const void* from, bool reads) {
  const char* source = static_cast<const char*>(from);
  const auto holds = [&](const auto& range) { return range.first <= source && source + 16 <= range.second; };
  simulated::require(uintptr_t(from) % 16 == 0 && std::ranges::any_of(gpu.readable, holds),
                     "a copy must read a tensor");
  memset(gpu.at(to, 16), simulated::kNanByte, 16);
  gpu.own_copies().back().push_back({gpu.at(to, 16), reads ? from : nullptr});
}

inline void commit_copies() { gpu.own_copies().emplace_back(); }

template <int kGroupsLeft>
void await_copies() {
  for (auto& groups = gpu.own_copies(); groups.size() > kGroupsLeft + 1; groups.pop_front())
    for (const auto [to, from] : groups.front()) from ? memcpy(to, from, 16) : memset(to, 0, 16);
}

template <class T>
T load_shared(uint32_t address) {
  T value;
  memcpy(&value, gpu.at(address, sizeof(T)), sizeof(T));
  return value;
}

inline uint32_t word_of_row(uint32_t row, int index) { return load_shared<std::array<uint32_t, 4>>(row)[index]; }

inline void load_matrices(uint32_t address, uint32_t (&words)[4]) {
  const auto rows = simulated::gather(address);
  for (int matrix = 0; matrix < 4; ++matrix)
    words[matrix] = word_of_row(rows[8 * matrix + simulated::lane() / 4], simulated::lane() % 4);
}

inline void load_transposed_matrices(uint32_t address, uint32_t (&words)[4]) {
  const auto rows = simulated::gather(address);
  const int column = simulated::lane() / 4, row = simulated::lane() % 4 * 2;
  const auto value = [&](int at) { return word_of_row(rows[at], column / 2) >> column % 2 * 16 & 0xFFFF; };
  for (int matrix = 0; matrix < 4; ++matrix)
    words[matrix] = value(8 * matrix + row) | value(8 * matrix + row + 1) << 16;
}

// m16n8k16. It rounds once, where the hardware truncates.
inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  const auto operands = simulated::gather(std::array{a[0], a[1], a[2], a[3], b_low, b_high});
  const auto value = [&](int group, int k, int word) {
    return double(bf16_to_float(operands[4 * group + k % 8 / 2][word] >> 16 * (k % 2)));
  };
  for (int i = 0; i < 4; ++i) {
    const int row = simulated::lane() / 4 + 8 * (i / 2), column = simulated::lane() % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) sum += value(row % 8, k, row / 8 + 2 * (k / 8)) * value(column, k, 4 + k / 8);
    sums[i] = sum;
  }
}

}  // namespace megamoe::ptx

using cudaStream_t = void*;
constexpr int cudaLaunchAttributeProgrammaticStreamSerialization = 1;

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class Argument>
int cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument), const Argument& argument) {
  using namespace simulated;
  require(config->gridDim.x > 0 && config->dynamicSmemBytes <= gpu.allowed_shared_bytes.at((const void*)kernel),
          "a launch must have blocks, and no more shared memory than was asked for");
  gridDim = config->gridDim, blockDim = config->blockDim, gpu.shared_bytes = config->dynamicSmemBytes;
  for (unsigned block = 0; block < config->gridDim.x * config->gridDim.y; ++block) {
    blockIdx = {block % config->gridDim.x, block / config->gridDim.x};
    memset(gpu.shared, kNanByte, kSharedBytes);
    gpu.copy_groups.clear();
    Block::current().run(blockDim.x, gpu.reversed, [&] { kernel(argument); });
    require(std::all_of(gpu.shared + gpu.shared_bytes, gpu.shared + kSharedBytes,
                        [](char c) { return c == char(kNanByte); }),
            "a block must write only its own shared memory");
  }
  return 0;
}

namespace megamoe::kernels {

inline void check(int, const char*) {}

template <class Kernel>
void preload(Kernel kernel, int shared_bytes) {
  simulated::gpu.allowed_shared_bytes[(const void*)kernel] = shared_bytes;
}

}  // namespace megamoe::kernels
